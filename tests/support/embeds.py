"""Prompts sent as `input_embeds`, on any device. Their rows are in none of the model's tables."""

import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import torch

from support import scenarios
from support.checkpoints import BYTE_TOKENS, SHAPE, WEIGHT_STD
from support.parity import assert_matches, random_prompt
from support.reference import Reference
from support.server import Completion, generate_body

PLACEHOLDER = 1  # the id that an answer gives for each token of such a prompt


@functools.cache
def soft_tables(streams, hidden=SHAPE["hidden_size"]):
    """Random rows for `BYTE_TOKENS` soft tokens, whose ids follow the vocabulary's."""
    generator = torch.Generator().manual_seed(7)
    rows = WEIGHT_STD * torch.randn(streams, BYTE_TOKENS, hidden, generator=generator)
    return rows.bfloat16().float()


def with_soft_tokens(reference):
    extended, (streams, _, hidden) = copy.copy(reference), reference.tables.shape
    extended.tables = torch.cat([reference.tables, soft_tables(streams, hidden)], dim=1)
    return extended


class SoftReference(Reference):
    def __init__(self, folder):
        super().__init__(folder)
        self.first_soft, self.tables = self.tables.shape[1], with_soft_tokens(self).tables

    def soften(self, prompt):
        return [self.first_soft + token for token in prompt]

    def embeds(self, ids):
        return self.rows(ids)[0].flatten(1).tolist()

    def logprobs(self, ids):
        scored = [PLACEHOLDER if token >= self.first_soft else token for token in ids[1:]]
        return self.distributions(ids)[torch.arange(len(scored)), scored]


class SoftClient:
    """Stands in for a server, and sends each prompt as the soft tokens of the same numbers."""

    def __init__(self, server):
        self.server, self.reference = server, SoftReference(server.model)

    def __getattr__(self, name):
        return getattr(self.server, name)

    def send(self, embeds, new_tokens, score_from=0, **fields):
        body = generate_body(None, new_tokens, score_from, input_embeds=embeds, **fields)
        return self.server.post("/generate", body)

    def parse(self, prompt, answer):
        completion = Completion.parse([PLACEHOLDER] * len(prompt), answer)
        completion.prompt = self.reference.soften(prompt)
        return completion

    def embeds(self, prompt):
        return self.reference.embeds(self.reference.soften(prompt))

    def generate(self, prompt, *asked, **fields):
        response = self.send(self.embeds(prompt), *asked, **fields)
        assert response.ok, response.text
        return self.parse(prompt, response.json())

    def generate_batch(self, prompts, *asked, **fields):
        response = self.send([self.embeds(prompt) for prompt in prompts], *asked, **fields)
        assert response.ok, response.text
        return [self.parse(*pair) for pair in zip(prompts, response.json(), strict=True)]

    def generate_at_once(self, prompts, *asked, **fields):
        """Every third prompt goes as plain ids, so that batches hold both kinds."""

        def generate(index):
            sender = self if index % 3 else self.server
            return sender.generate(prompts[index], *asked, **fields)

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(generate, range(len(prompts))))


def retraction(client, rng):
    """In one request, since such bodies take longer to read than a GPU does to answer them."""
    together = copy.copy(client.server)
    together.generate_at_once = client.generate_batch
    return scenarios.retraction(together, rng)


def reuse(client, rng):
    """Only the same numbers share KV, although all such prompts have the same ids."""
    prompt, page = random_prompt(rng, 37), client.info["page_size"]
    others = [[prompt[0] ^ 1, *prompt[1:]], [*prompt[:20], prompt[20] ^ 1, *prompt[21:]]]
    completions = [client.generate(one, 6, score_from=-1) for one in (prompt, *others)]
    completions.append(client.server.generate([PLACEHOLDER] * 37, 6, score_from=-1))
    completions.append(client.generate(prompt, 6, score_from=-1, extra_key="another tenant"))
    assert [c.meta["cached_tokens"] for c in completions] == [0] * 5
    again = client.generate(prompt, 6, score_from=-1)
    assert again.meta["cached_tokens"] == 36 // page * page
    return [*completions, again]


ALL = [scenarios.alone, scenarios.batch, scenarios.chunks, retraction, reuse]


def check(scenario, server, tolerance):
    client = SoftClient(server)
    scenarios.check(scenario, client, client.reference, tolerance)


def check_briefly(server, tolerance):
    client, rng = SoftClient(server), random.Random("embeds")
    lengths = (1, 9, 20, server.info["chunked_prefill_size"] + 5)
    completions = client.generate_at_once([random_prompt(rng, n) for n in (7, *lengths)], 8)
    assert_matches(client.reference, completions, tolerance)

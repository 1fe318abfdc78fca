"""Checks of a server that speculates for a target from `support.drafts`, on any device."""

import random
import re
from collections import Counter

import torch

from support import drafts
from support.drafts import WORDS
from support.parity import Gap, assert_matches, random_prompt, regret
from support.penalties import adjusted

ALWAYS = {"SGLANG_SCALE_SEQ_SPECULATE": "always"}
FEW_WORDS = {str(word): 12 for word in WORDS}
# A sound sampler lies this many deviations off in one of 150,000 tries.
MAX_DEVIATIONS = 4.5
SAMPLINGS = [
    {"temperature": 0.7},
    {"top_k": 2, "frequency_penalty": 0.3},
    {"top_p": 0.7, "presence_penalty": 1.0},
    {"min_p": 0.4, "repetition_penalty": 1.8},
]


def prompt_of_words(rng, num_tokens):
    return random_prompt(rng, 1) + rng.choices(WORDS, k=num_tokens - 1)


def accepted(completions):
    """How many steps accepted each number of drafted tokens."""
    histograms = (completion.meta["spec_correct_drafts_histogram"] for completion in completions)
    return sum((Counter(dict(enumerate(histogram))) for histogram in histograms), Counter())


def expected_accepted(propose, completion, chain_tokens):
    """The same by the reference draft, without a last step that may reach past the output."""
    ids, known, counts = completion.ids, len(completion.prompt) + 1, Counter()
    while known + chain_tokens - 1 <= len(ids) and known < len(ids):
        pairs = zip(propose(ids[:known], chain_tokens - 1), ids[known:], strict=False)
        count = [*(ours == theirs for ours, theirs in pairs), False].index(False)
        counts[count] += 1
        known += count + 1
    return counts


def assert_greedy(reference, completions, tolerance):
    assert_matches(reference, completions, tolerance)
    for completion in completions:
        distributions = reference.distributions(completion.ids)[:-1]
        assert regret(distributions, completion.output) <= 2 * tolerance.largest


def check_every_accepted_length(server, reference, tolerance):
    """The outputs cross a page's edge, at different places of their chains."""
    server.flush()
    rng, completions = random.Random(0), []
    lengths = set(range(server.info["speculative_num_draft_tokens"]))
    while set(accepted(completions)) != lengths:
        assert len(completions) < 100, accepted(completions)
        completions += server.generate_batch([prompt_of_words(rng, n) for n in range(1, 15, 2)], 26)
    assert {len(completion.output) for completion in completions} == {26}
    assert_greedy(reference, completions, tolerance)
    server.assert_idle()


def share_as_the_reference_drafts(server, reference):
    """Of the steps that the reference draft foresees, the share that the server had too."""
    server.flush()
    rng, chunk = random.Random(1), server.info["chunked_prefill_size"]
    prompts = [prompt_of_words(rng, n) for n in (1, 6, chunk + 3)]
    completions = server.generate_batch(prompts, 24)
    completions.append(server.generate(completions[-1].ids[:-6], 24, score_from=-1))
    assert completions[-1].meta["cached_tokens"] >= chunk
    propose, width = drafts.proposer(server, reference), server.info["speculative_num_draft_tokens"]
    pairs = [(expected_accepted(propose, c, width), accepted([c])) for c in completions]
    print(pairs)
    assert any(count for foreseen, _ in pairs for count in foreseen)
    return sum((a & b).total() for a, b in pairs) / sum(a.total() for a, _ in pairs)


def truncated(logprobs, sampling):
    probs, order = logprobs.exp().sort(descending=True)
    kept = torch.arange(probs.shape[1]) < sampling.get("top_k", probs.shape[1])
    kept = kept & (probs.cumsum(-1) - probs <= sampling.get("top_p", 2))
    kept &= probs >= probs[:, :1] * sampling.get("min_p", 0)
    probs = torch.zeros_like(probs).scatter(1, order, probs * kept)
    return probs / probs.sum(-1, keepdim=True)


def deviations(probs, tokens, guesses):
    """How far the count of some kind of token lies from what `probs` predict, at most.

    The kinds are the four likeliest tokens at each place, and the one that NGRAM would guess.
    """
    kinds = torch.cat([probs.topk(len(WORDS)).indices, guesses[:, None]], dim=1)
    chances = probs.gather(1, kinds)
    excess = ((kinds == tokens[:, None]).float() - chances).sum(0)
    return (excess.abs() / ((chances * (1 - chances)).sum(0) + 1).sqrt()).max().item()


def check_sampling(server, reference, tolerance, sampling):
    rng = random.Random(2)
    sampling = {"max_new_tokens": 40, "ignore_eos": True, "logit_bias": FEW_WORDS, **sampling}
    completions = []
    for _ in range(2):
        prompts = [prompt_of_words(rng, 5) for _ in range(8)]
        completions += server.generate_batch(prompts, 40, -1, sampling_params=sampling)
    assert len(accepted(completions)) > 2
    logprobs = torch.cat([adjusted(reference, completion, sampling) for completion in completions])
    tokens = torch.tensor([token for completion in completions for token in completion.output])
    reported = [logprob for completion in completions for logprob in completion.logprobs]
    gap = Gap.between(reported, logprobs.gather(1, tokens[:, None])[:, 0])
    assert gap.within(tolerance), gap

    texts = [c.ids[:end] for c in completions for end in range(len(c.prompt), len(c.ids))]
    guesses = torch.tensor([drafts.ngram_proposal(text, 1)[0] for text in texts])
    probs = truncated(logprobs, sampling)
    assert deviations(probs, tokens, guesses) < MAX_DEVIATIONS
    # The same test fails samplers that lean to the draft or to the likeliest, or cut nothing off.
    generator = torch.Generator().manual_seed(0)
    leaning = torch.rand(len(tokens), generator=generator) < 0.4
    biased = [torch.where(leaning, other, tokens) for other in (guesses, probs.argmax(-1))]
    if {"top_k", "top_p", "min_p"} & set(sampling):
        biased.append(torch.multinomial(logprobs.exp(), 1, generator=generator)[:, 0])
    assert min(deviations(probs, wrong, guesses) for wrong in biased) > MAX_DEVIATIONS


def check_grammar(server, reference, tolerance):
    """A request with a grammar, beside one without."""
    rng, pattern = random.Random(3), "[ab]{6}x[a-d]{9}"
    prompts = [prompt_of_words(rng, 9 + index) for index in range(5)]
    greedy = {"max_new_tokens": 20, "temperature": 0}
    samplings = [greedy | {"regex": pattern}] * 4 + [greedy]
    *bound, free = server.generate_batch(prompts, 20, -1, sampling_params=samplings)
    assert_greedy(reference, [free], tolerance)
    assert max(accepted(bound)) > 0
    for completion in bound:
        text = "".join(chr(token + 33) for token in completion.output[:-1])
        assert re.fullmatch(pattern, text), completion.output
        assert completion.meta["finish_reason"]["type"] == "stop"
        rows = reference.distributions(completion.ids)[len(completion.prompt) - 1 : -1]
        for place, allowed in [*((n, WORDS[:2]) for n in range(6)), (7, WORDS), (15, WORDS)]:
            best = rows[place, allowed].log_softmax(-1).max()
            assert abs(completion.logprobs[place] - best) <= tolerance.largest

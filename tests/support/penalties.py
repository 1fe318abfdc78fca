"""Penalties as sglang defines them, on the output alone, and their checks on any device."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch

from support.parity import random_prompt, regret
from support.scenarios import END

PENALTIES = [
    {"frequency_penalty": 0.9},
    {"presence_penalty": 1.9},
    {"repetition_penalty": 1.9},
    {"frequency_penalty": -0.3, "presence_penalty": 1.5, "repetition_penalty": 1.3},
    {},
]
FEW_TOKENS = {str(token): 1.5 for token in range(40, 46)}  # so that tokens come again


def penalised(logits, output, sampling):
    """`logits` has a row for each token of `output`."""
    chosen = torch.nn.functional.one_hot(torch.tensor(output), logits.shape[1])
    counts = chosen.cumsum(0) - chosen
    logits = logits - sampling.get("frequency_penalty", 0) * counts
    logits -= sampling.get("presence_penalty", 0) * (counts > 0)
    scale = torch.where(counts > 0, sampling.get("repetition_penalty", 1.0), 1.0)
    return torch.where(logits < 0, logits * scale, logits / scale)


@torch.no_grad()
def adjusted(reference, completion, sampling):
    """The log-probabilities of each output token after penalties, bias and temperature."""
    states = reference.states(completion.ids)[len(completion.prompt) - 1 : -1]
    logits = penalised(reference.model.lm_head(states), completion.output, sampling)
    for token, bias in sampling.get("logit_bias", {}).items():
        logits[:, int(token)] += bias
    return (logits / (sampling.get("temperature", 1) or 1)).log_softmax(-1)


def _greedy(index, new_tokens):
    usual = {"max_new_tokens": new_tokens, "temperature": 0, "logit_bias": FEW_TOKENS | {END: -99}}
    return usual | PENALTIES[index % len(PENALTIES)]


def _assert_followed(reference, completions, samplings, tolerance):
    for completion, sampling in zip(completions, samplings, strict=True):
        unpenalised = adjusted(reference, completion, _greedy(-1, 0))
        assert regret(adjusted(reference, completion, sampling), completion.output) <= (
            2 * tolerance.largest
        ), sampling
        if sampling != _greedy(-1, sampling["max_new_tokens"]):
            assert regret(unpenalised, completion.output) > 2 * tolerance.largest


def check_in_a_batch(server, reference, tolerance):
    """The later prompts span chunks while the earlier ones decode."""
    rng, chunk = random.Random(0), server.info["chunked_prefill_size"]
    prompts = [random_prompt(rng, n) for n in (1, 5, chunk + 1, 9, 2 * chunk + 3)]
    samplings = [_greedy(index, 24 + index) for index in range(len(prompts))]
    completions = server.generate_batch(prompts, None, -1, sampling_params=samplings)
    _assert_followed(reference, completions, samplings, tolerance)


def check_through_a_retraction(server, reference, tolerance):
    rng = random.Random(1)
    prompts = [random_prompt(rng, server.pool_tokens // 20 + i) for i in range(12)]
    samplings = [_greedy(index % 4, server.pool_tokens // 8) for index in range(len(prompts))]

    def ask(prompt, sampling):
        return server.generate(prompt, None, -1, sampling_params=sampling)

    with ThreadPoolExecutor(len(prompts)) as pool:
        completions = list(pool.map(ask, prompts, samplings))
    assert any(completion.meta["num_retractions"] for completion in completions)
    _assert_followed(reference, completions, samplings, tolerance)


def check_min_new_tokens(server, reference, tolerance):
    """The end comes as soon as it may."""
    eager = {"temperature": 0, "logit_bias": {END: 99}}
    samplings = [eager | {"min_new_tokens": least} for least in range(5)]
    completions = server.generate_batch([[1, 2]] * 5, None, -1, sampling_params=samplings)
    assert [each.output.index(END) for each in completions] == list(range(5))


ALL = [check_in_a_batch, check_through_a_retraction, check_min_new_tokens]

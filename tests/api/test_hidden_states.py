"""Each token that was fed to the model has its hidden state returned once."""

import pytest
import torch

from support.parity import assert_close, random_prompt
from support.replies import answer, events


def ask(server, prompts, new_tokens, mode=True):
    """No log-probabilities are asked for, or sglang would mix no chunk."""
    each = [{"max_new_tokens": count, "temperature": 0} for count in new_tokens]
    body = {"input_ids": prompts, "sampling_params": each, "return_hidden_states": mode}
    return answer(server, "/generate", body)


def assert_states(talker, prompt, reply):
    of_prompt, *of_output = reply["meta_info"]["hidden_states"]
    assert len(of_prompt) == len(prompt)
    assert_close([*of_prompt, *of_output], talker.states(prompt + reply["output_ids"][:-1]))


@pytest.mark.parametrize(("length", "new_tokens"), [(33, 2), (32, 1), (70, 3), (40, 0)])
def test_across_chunks_and_a_cached_prompt(server, talker, rng, length, new_tokens):
    prompt = random_prompt(rng, length)
    for _ in range(2):
        (reply,) = ask(server, [prompt], [new_tokens])
        assert len(reply["output_ids"]) == new_tokens
        assert_states(talker, prompt, reply)


def test_a_stream_has_them_once_at_its_end(server, talker, rng):
    prompt, sampling = random_prompt(rng, 37), {"max_new_tokens": 6, "temperature": 0}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_hidden_states": True}
    *earlier, last = events(server, "/generate", body)
    assert earlier and not any("hidden_states" in chunk["meta_info"] for chunk in earlier)
    assert_states(talker, prompt, last)
    for chunk in events(server, "/generate", body | {"return_hidden_states": "last"}):
        assert len(chunk["meta_info"]["hidden_states"]) == len(
            last["meta_info"]["hidden_states"][1]
        )


def test_each_sample_has_its_own(server, talker, rng):
    prompt = random_prompt(rng, 37)
    sampling = {"max_new_tokens": 3, "temperature": 0, "n": 2}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_hidden_states": True}
    first, second = answer(server, "/generate", body)
    assert_states(talker, prompt, first)
    assert_states(talker, prompt, second)


def test_inside_a_mixed_chunk(server, talker, rng):
    prompts = [random_prompt(rng, length) for length in (3, 6, 128)]
    before = server.metric("cuda_graph_passes_total", "decode_")
    replies = ask(server, prompts, [4, 4, 1])
    assert server.metric("cuda_graph_passes_total", "decode_") - before <= 1
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_states(talker, prompt, reply)


def assert_last_state(talker, prompt, reply):
    expected = talker.states(prompt + reply["output_ids"])[-2]
    assert_close(reply["meta_info"]["hidden_states"], expected)


@pytest.mark.parametrize(("mode", "check"), [(True, assert_states), ("last", assert_last_state)])
def test_across_a_retraction(server, talker, rng, mode, check):
    prompts = [random_prompt(rng, 30 + index) for index in range(7)]
    replies = ask(server, prompts, [40] * len(prompts), mode)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        check(talker, prompt, reply)


def test_neighbours_ask_for_other_states(server, talker, rng):
    prompts = [random_prompt(rng, length) for length in (5, 9, 41)]
    none, last, full = ask(server, prompts, [3, 3, 3], [False, "last", True])
    assert not none["meta_info"].get("hidden_states")
    assert_last_state(talker, prompts[1], last)
    assert_states(talker, prompts[2], full)


@pytest.mark.parametrize("mode", [True, "last"])
@pytest.mark.parametrize("new_tokens", [0, 1, 3])
def test_a_completion_has_its_last_state(server, talker, new_tokens, mode):
    prompt = "A prompt that is longer than one chunk."
    body = {"model": "m", "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    body["return_hidden_states"] = mode
    fed = talker.encode(prompt + talker.greedy(prompt, max(new_tokens, 1)))[:-1]
    expected, cached = talker.states(fed)[-1], server.metric("cached_tokens_total")
    for reply in (
        answer(server, "/v1/completions", body),
        events(server, "/v1/completions", body)[-1],
    ):
        assert_close(torch.tensor(reply["choices"][0]["hidden_states"]), expected)
    assert server.metric("cached_tokens_total") > cached  # no state of the prefix is needed

"""A request that leaves no token to sample fails alone."""

import pytest

from support.checkpoints import VOCAB_SIZE
from support.replies import answer, assert_refused, events


def body(**sampling):
    return {"text": "a", "sampling_params": {"max_new_tokens": 8, "temperature": 0, **sampling}}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("regex", ["ab", "(){0}"], ids=["decoding", "at once"])
def test_a_grammar_that_ends_before_min_new_tokens(server, talker, regex, temperature):
    stuck = body(regex=regex, min_new_tokens=6, temperature=temperature)
    assert_refused(server.post("/generate", stuck), "min_new_tokens")

    batch = {"text": ["a", "a"], "sampling_params": [b["sampling_params"] for b in (stuck, body())]}
    parts = events(server, "/generate", batch)
    *_, failed = (part for part in parts if part["index"] == 0)
    *_, neighbour = (part for part in parts if part["index"] == 1)
    assert failed["text"] == ("ab" if regex == "ab" else "")
    assert "min_new_tokens" in failed["meta_info"]["finish_reason"]["message"]
    assert neighbour["text"] == talker.greedy("a", 8)


def test_a_dead_end_at_the_last_token(server):
    stuck = body(regex="ab", min_new_tokens=3, max_new_tokens=3)
    assert_refused(server.post("/generate", stuck), "min_new_tokens")


def test_a_grammar_that_is_long_enough_is_served(server, talker):
    assert answer(server, "/generate", body(regex="ab", min_new_tokens=2))["text"] == "ab"
    first = talker.tokenizer.decode([0])  # the token that stands in at a dead end
    assert answer(server, "/generate", body(regex=f"[{first}]{{3}}"))["text"] == first * 3


def test_stop_ids_that_cover_the_vocabulary(server):
    stuck = body(stop_token_ids=list(range(VOCAB_SIZE)), min_new_tokens=2, temperature=1)
    assert_refused(server.post("/generate", stuck), "no token to sample")

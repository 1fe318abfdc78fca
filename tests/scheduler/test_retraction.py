"""A request is retracted at every decode step, so also before its prefill's result is read."""

import random

from support.checkpoints import write_checkpoint
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.replies import events
from support.server import Server

EVERY_STEP = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "1"}


def test_every_request_keeps_its_own_log_probabilities(tmp_path):
    model, rng = write_checkpoint(tmp_path / "model", 2), random.Random(0)
    with Server(model, tmp_path, "--chunked-prefill-size 64", env=EVERY_STEP) as server:
        # The longest prompt goes first, so the others' scores lie behind those of a retracted one.
        for lengths in ((20, 9, 13), (90, 11, 7, 15)):
            completions = server.generate_batch([random_prompt(rng, n) for n in lengths], 5)
            assert completions[0].meta["num_retractions"] > 0
            assert_matches(Reference(model), completions, FLOAT32)
            assert [len(c.logprobs) for c in completions] == [n - 1 + 5 for n in lengths]
        server.assert_idle()

        # A stream's first part carries the prompt's scores, so it must wait for them.
        body = {"model": "m", "prompt": ["a" * 20, "b" * 9, "c" * 13], "max_tokens": 5}
        body |= {"echo": True, "logprobs": 0, "temperature": 0, "ignore_eos": True}
        scores = [0, 0, 0]
        for event in events(server, "/v1/completions", body):
            for choice in event["choices"]:
                scores[choice["index"]] += len((choice["logprobs"] or {}).get("tokens", ()))
        assert scores == [25, 14, 18]

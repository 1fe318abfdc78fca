"""Streams that decode while a long prompt is prefilled."""

import json
import random
import re

from support.parity import assert_matches, random_prompt
from support.server import Completion, generate_body


def run_together(server, reference, tolerance, lengths, new_tokens, stream=True):
    """The passes in order: a prefill's tokens, or 0 for a decode step. The server logs each."""
    server.flush()
    rng, log_start = random.Random(sum(lengths)), len(server.log)
    prompts = [random_prompt(rng, length) for length in lengths]
    body = generate_body(prompts, 0, stream=stream)
    body["sampling_params"] = [body["sampling_params"] | {"max_new_tokens": n} for n in new_tokens]
    response = server.post("/generate", body)
    assert response.ok, response.text
    if stream:
        events = map(json.loads, re.findall(r"^data: (\{.*)", response.text, re.MULTILINE))
        answers = {event["index"]: event for event in events}
    else:
        answers = response.json()
    completions = [Completion.parse(prompt, answers[i]) for i, prompt in enumerate(prompts)]
    assert [len(completion.output) for completion in completions] == list(new_tokens)
    assert_matches(reference, completions, tolerance)
    server.assert_idle()
    passes = re.findall(r"Prefill batch.*#new-token: (\d+)|Decode batch", server.log[log_start:])
    return [int(tokens or 0) for tokens in passes]


def check_interleaving(server, reference, tolerance):
    """The first pass has no stream to wait for. A step follows each later one.

    On the CPU those are short. A GPU gets through a whole chunk of so small a model in time.
    """
    chunk = server.info["chunked_prefill_size"]
    passes = run_together(server, reference, tolerance, (16, 16, 4 * chunk), (60, 60, 2))
    *chunks, _ = [tokens for tokens in passes[1:] if tokens]
    assert passes[0] == chunk
    assert passes[1 : 2 * len(chunks) + 1] == [each for tokens in chunks for each in (tokens, 0)]
    assert chunks == sorted(chunks, reverse=True)
    assert chunks[0] < 0.72 * chunk if server.info["device"] == "cpu" else chunks[0] == chunk

"""Checks of the states that a server saves, on any device."""

import random
import time
from pathlib import Path

import torch
from safetensors import safe_open

from support.parity import random_prompt

SAVE = {"save_states": True}
NO_END = {"256": -100}  # with ignore_eos, sglang would admit only what can finish


def environment(folder, layers="0,1,2"):
    Path(folder).mkdir(exist_ok=True)
    return {"SGLANG_SCALE_SEQ_STATES": str(folder), "SGLANG_SCALE_SEQ_STATE_LAYERS": layers}


def read(folder, rid):
    file, deadline = Path(folder) / f"{rid}.safetensors", time.monotonic() + 30
    while not file.exists():
        assert time.monotonic() < deadline, f"there is no {file}"
        time.sleep(0.02)
    with safe_open(file, framework="pt") as reader:
        return reader.get_tensor("token_ids"), reader.get_tensor("hidden_states"), reader.metadata()


def largest_error(server, reference, folder):
    """Relative to a state's length, through chunks, a reused prefix and a full pool."""
    rng, errors = random.Random(0), []
    shared = random_prompt(rng, 40)
    batches = ([shared], [shared + random_prompt(rng, n) for n in (1, 9, 30, 55, 17, 4)])
    for prompts, new_tokens in zip(batches, (1, 60), strict=True):
        sampling = {"max_new_tokens": new_tokens, "logit_bias": NO_END, "custom_params": SAVE}
        completions = server.generate_batch(prompts, None, -1, sampling_params=sampling)
        for completion in completions:
            ids, states, metadata = read(folder, completion.meta["id"])
            assert ids.tolist() == completion.ids[:-1]
            assert int(metadata["prompt_tokens"]) == len(completion.prompt)
            wanted = reference.tapped(ids, [int(each) for each in metadata["layers"].split(",")])
            errors.append(((states - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
    assert any(completion.meta["cached_tokens"] for completion in completions)
    return torch.stack(errors).max().item()

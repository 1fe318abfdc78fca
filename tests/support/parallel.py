"""Servers that span several ranks, and what each must show on any device."""

import importlib.util
import os
import random
from pathlib import Path

from support.parity import assert_matches, random_prompt

# The streams, what else differs in the checkpoint, and the flags.
TP = (4, {}, "--tp-size 2")
TP_ONE_KV_HEAD = (3, {"num_key_value_heads": 1, "tie_word_embeddings": True}, "--tp-size 2")
PP = (4, {"tie_word_embeddings": True, "num_hidden_layers": 3}, "--pp-size 2")
DP = (2, {}, "--dp-size 2")


def cpu_ranks(tp_size, num_ranks=None):
    """The environment for several ranks on a CPU.

    sglang wants a core named for each rank: older releases count only the tensor-parallel ones.
    """
    package = Path(importlib.util.find_spec("sglang").origin).parent
    if not num_ranks or "numa_index" not in (package / "srt/utils/numa_utils.py").read_text():
        num_ranks = tp_size
    cores = sorted(os.sched_getaffinity(0))
    binding = "|".join(str(cores[rank % len(cores)]) for rank in range(num_ranks))
    return {"SGLANG_NCCL_SO_PATH": "/nonexistent", "SGLANG_CPU_OMP_THREADS_BIND": binding}


def check_both_replicas(server, reference, tolerance):
    """Each replica computes the prompt once, for it has a cache of its own."""
    server.flush()
    prompt = random_prompt(random.Random("replicas"), 70)
    for first_time in (True, False):
        for replica in range(2):
            completion = server.generate(prompt, 6, score_from=-1, routed_dp_rank=replica)
            assert completion.meta["dp_rank"] == replica
            assert (completion.meta["cached_tokens"] == 0) == first_time
            assert_matches(reference, [completion], tolerance)

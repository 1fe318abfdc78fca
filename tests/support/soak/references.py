"""The reference for a soaked server, which rounds where that server does."""

import copy

import torch

from support import fp8, int4, quantised
from support.parity import BFLOAT16, FLOAT32


def plain_model(server):
    twin = quantised.plain_twin(server.model)
    return twin if twin.exists() else server.model


def _rounds(server):
    """Its weights, and its KV."""
    return server.info["quantization"] == "fp8", server.info["kv_cache_dtype"] == "fp8_e4m3"


def tolerance(server):
    weights, kv = _rounds(server)
    if server.info["kv_cache_dtype"] == "int4":
        on_gpu = int4.WITH_FP8_WEIGHTS if weights else int4.ON_GPU
        return int4.ON_CPU if server.device == "cpu" else on_gpu
    return FLOAT32 if server.device == "cpu" else fp8.FP8 if weights or kv else BFLOAT16


def as_served(server, reference, adapter=None):
    reference, (weights, kv) = copy.deepcopy(reference), _rounds(server)
    if weights:
        fp8.round_weights(reference)
    if kv:
        fp8.round_kv(reference, torch.float8_e4m3fn, server.info["attention_backend"] == "fa3")
    if server.info["kv_cache_dtype"] == "int4":
        int4.round_kv(reference, int4.calibrate(reference, server.info["context_length"]))
    if adapter:
        (adapter.put_beside if weights else adapter.merge)(reference)
    return reference

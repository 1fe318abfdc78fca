"""References that round to FP8 where the server does."""

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from support.parity import Gap

# Equal rounding does not give equal results: bfloat16 noise moves some values to the next FP8
# step, and FA3 also rounds the attention weights.
FP8 = Gap(mean=0.06, largest=0.35)


def _attend(module, q, k, v, *args, **options):
    def rounded(x):
        return x.to(module.kv_dtype).to(x.dtype)

    q = rounded(q) if module.rounds_queries else q
    return sdpa_attention_forward(module, q, rounded(k), rounded(v), *args, **options)


AttentionInterface.register("fp8_kv", _attend)
AttentionMaskInterface.register("fp8_kv", sdpa_mask)


def round_kv(reference, dtype, queries_too):
    """K and V without a scale. FA3 takes Q in the cache's type as well."""
    reference.model.set_attn_implementation("fp8_kv")
    for layer in reference.model.model.layers:
        layer.self_attn.kv_dtype, layer.self_attn.rounds_queries = dtype, queries_too
    return reference


def _round_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def round_weights(reference):
    """The layers' weights with a scale an output channel, and their inputs with a scale a row."""
    for module in reference.model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = _round_rows(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: _round_rows(inputs[0]))
    return reference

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
    def rounded(x, scale=1):
        limit = torch.finfo(module.kv_dtype).max
        return (x / scale).clamp(-limit, limit).to(module.kv_dtype).to(x.dtype) * scale

    q = rounded(q) if module.rounds_queries else q
    k, v = map(rounded, (k, v), module.kv_scales)
    return sdpa_attention_forward(module, q, k, v, *args, **options)


AttentionInterface.register("fp8_kv", _attend)
AttentionMaskInterface.register("fp8_kv", sdpa_mask)


def round_kv(reference, dtype, queries_too, scales=None):
    """`scales(layer)` are those of K and V. FA3 takes Q in the cache's type as well."""
    reference.model.set_attn_implementation("fp8_kv")
    for index, layer in enumerate(reference.model.model.layers):
        layer.self_attn.kv_scales = scales(index) if scales else (1, 1)
        layer.self_attn.kv_dtype, layer.self_attn.rounds_queries = dtype, queries_too
    return reference


def _round_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def round_inputs(linear, group_size=None):
    """With a scale a row, or one for each group of its features."""

    def rounded(_, inputs):
        return _round_rows(inputs[0].unflatten(-1, (-1, group_size or linear.in_features))).flatten(
            -2
        )

    linear.register_forward_pre_hook(rounded)


def round_weights(reference):
    """The layers' weights with a scale an output channel, and their inputs with a scale a row."""
    for module in reference.model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = _round_rows(module.weight.data)
            round_inputs(module)
    return reference

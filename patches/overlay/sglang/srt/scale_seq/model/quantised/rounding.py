"""Rounds an update's weights to FP8 as `--quantization fp8` did the first ones.

Each output has a scale of its own, so a projection can be rounded apart from those fused with it.
"""

from __future__ import annotations

from typing import Any

import torch

from sglang.srt.layers.quantization import fp8
from sglang.srt.runtime_context import get_parallel
from sglang.srt.scale_seq.model.layout import FUSED, Layout


def has_been_rounded(linear: Any) -> bool:
    """While it was loaded. A checkpoint's own FP8 weights take no update."""
    method = getattr(linear, "quant_method", None)
    is_ours = isinstance(method, fp8.Fp8LinearMethod) and not method.is_checkpoint_fp8_serialized
    return is_ours and hasattr(linear, "weight_scale")


def takes_updates(linear: Any) -> bool:
    """Marlin repacks a whole fused weight, and other kernels may have one scale for it."""
    method = linear.quant_method
    return bool(method.cutlass_fp8_supported and not method.use_marlin)


def copy_rounded(model: Any, linear: Any, name: str, tensor: torch.Tensor) -> None:
    """`name` and `tensor` are as in a checkpoint."""
    layout = Layout(model.config, get_parallel().tp_rank, get_parallel().tp_size)
    fused, index = next(
        (fused, index)
        for fused, parts in FUSED.items()
        for index, part in enumerate(parts)
        if name.endswith(f"{part}.weight")
    )
    share = tensor[layout.outputs[fused][index].held, layout.inputs[fused].held]
    share = share.to(linear.weight.device, torch.bfloat16).contiguous()
    codes, scales = fp8.per_token_group_quant_fp8(share, share.shape[1])
    widths = layout.widths(fused)
    linear.weight.t().split(widths)[index].copy_(codes)
    linear.weight_scale.view(-1).split(widths)[index].copy_(scales.view(-1))

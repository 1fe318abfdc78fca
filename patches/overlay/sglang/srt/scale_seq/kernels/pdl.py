"""Programmatic dependent launch: from Hopper on, a kernel may start before the one ahead ends."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda


@functools.cache
def is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `await_inputs` before it touches an activation."""
    return dict.fromkeys(("PDL", "launch_pdl"), is_hopper_or_later(device))


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        tl_cuda.gdc_wait()
        tl_cuda.gdc_launch_dependents()


@triton.jit
def prefetch_rows(rows: tl.tensor, ROW_SIZE: tl.constexpr, LINES: tl.constexpr) -> None:
    """Start to bring some cache lines of each weight row into L2, ahead of `gdc_wait`."""
    LINE: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
    lines = rows[:, None] + tl.minimum(tl.arange(0, LINES) * LINE, ROW_SIZE - 1)[None, :]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1
    )


@triton.jit
def prefetch_share(start: tl.tensor, share_bytes: tl.tensor) -> None:
    """Start to bring this program's share of a tensor into L2. The size is a multiple of 16."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r",
        [start.to(tl.int64) + tl.program_id(0) * share_bytes, share_bytes],
        tl.int32,
        False,
        1,
    )

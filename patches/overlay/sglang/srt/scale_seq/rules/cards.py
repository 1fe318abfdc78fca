"""What each kind of NVIDIA card can run. This is settled before any weight is loaded."""

from __future__ import annotations

import platform
from typing import NamedTuple

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)
HEAD_SIZES = {128: ("fa3", "triton", "flashinfer"), 64: ("triton",)}  # with their backends


class Card(NamedTuple):
    capability: tuple[int, int]

    @property
    def is_hopper(self) -> bool:
        return HOPPER <= self.capability < BLACKWELL

    @property
    def has_fp8(self) -> bool:
        """Else FP8 weights run on sglang's Marlin kernel."""
        return self.capability >= ADA

    def default_backend(self, head_dim: int) -> str:
        return "fa3" if self.is_hopper and head_dim == 128 and _has_fa3_wheel() else "triton"

    def runs_e4m3(self, backend: str | None) -> bool:
        """Whether K and V can be kept as fp8_e4m3."""
        return self.capability >= (HOPPER if backend == "fa3" else ADA)

    def runs(self, backend: str, kv_cache_dtype: str) -> bool:
        if backend != "fa3":
            return True
        has_dtype = kv_cache_dtype != "fp8_e4m3" or self.runs_e4m3(backend)
        return has_dtype and self.capability < BLACKWELL and _has_fa3_wheel()

    def refusal(self, kv_cache_dtype: str) -> str | None:
        """Why no backend serves this KV dtype on this card."""
        card = "a card of compute capability {}.{}".format(*self.capability)
        if self.capability < AMPERE:  # sglang would change to float16 as it loads the model
            return f"{card} has no bfloat16; use an Ampere or newer card, or --device cpu."
        if kv_cache_dtype == "fp8_e4m3" and not self.runs_e4m3(None):
            return (
                f"--kv-cache-dtype fp8_e4m3 does not run on {card}; use --kv-cache-dtype fp8_e5m2."
            )
        return None


def _has_fa3_wheel() -> bool:
    return platform.machine() != "aarch64"

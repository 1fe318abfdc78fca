"""Round as a server does, while computing in float32, which every CPU does quickly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scale_seq.errors import ToolError
from scale_seq.models.rules import kv

_DTYPES = {
    "float": torch.float32,
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "half": torch.float16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class Precision:
    """In the words of the server's flags. None means that it is left at `dtype`."""

    dtype: str = "float32"
    quantization: str | None = None
    kv_cache_dtype: str | None = None

    @classmethod
    def of_server(cls, info: dict[str, Any]) -> Precision:
        given = {
            key: info[key]
            for key in ("dtype", "quantization", "kv_cache_dtype")
            if info.get(key) not in (None, "auto")
        }
        for key, value in given.items():
            if value not in _DTYPES and (key, value) != ("kv_cache_dtype", kv.INT4):
                raise ToolError(
                    f"No tolerance is known for a server with --{key.replace('_', '-')} {value}. "
                    "Verify one that is launched without it."
                )
        return cls(**{"dtype": "float32" if info.get("device") == "cpu" else "bfloat16"} | given)

    @property
    def is_exact(self) -> bool:
        used = filter(None, (self.dtype, self.quantization, self.kv_cache_dtype))
        return all(_DTYPES.get(name) == torch.float32 for name in used)

    def round(self, x: torch.Tensor) -> torch.Tensor:
        return _round(x, self.dtype)

    def impose(self, module: nn.Module) -> None:
        """Change `module` in place, to round its weights and every result."""
        for weight in module.parameters():
            weight.data = self.round(weight.data)
        for part in module.modules():
            part.register_forward_hook(self._round_result)
            if self.quantization and isinstance(part, nn.Linear):
                part.weight.data = self._quantise(part.weight.data)
                part.register_forward_pre_hook(lambda _, inputs: self._quantise(inputs[0]))

    def _round_result(self, _module: nn.Module, _inputs: Any, result: Any) -> Any:
        return self.round(result) if isinstance(result, torch.Tensor) else result

    def _quantise(self, x: torch.Tensor) -> torch.Tensor:
        """With a scale for each row."""
        name = self.quantization or self.dtype
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(_DTYPES[name]).max
        return _round(x / scale, name) * scale


@dataclass(frozen=True)
class RoundingCache:
    """Stands in for one layer's KV cache."""

    precision: Precision
    scales: tuple[float, float]  # of K and of V

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        name = self.precision.kv_cache_dtype or self.precision.dtype
        pairs = zip((keys, values), self.scales, strict=True)
        return tuple(_round(x / scale, name) * scale for x, scale in pairs)


def _round(x: torch.Tensor, name: str) -> torch.Tensor:
    dtype = _DTYPES[name]
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()

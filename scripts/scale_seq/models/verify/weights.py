"""The plain weights that a checkpoint holds, or stands for if it is quantised."""

from __future__ import annotations

import torch
from safetensors import safe_open

from scale_seq.models.rules import checkpoint
from scale_seq.models.source import Source


class Weights:
    def __init__(self, source: Source) -> None:
        self._source, quantisation = source, checkpoint.quantisation_of(source.config)
        self._schemes = quantisation.schemes if quantisation else {}
        self._shapes = checkpoint.tensor_shapes(source.config)

    @property
    def has_fp8(self) -> bool:
        return any(scheme.bits == 8 for scheme in self._schemes.values())

    def kv_scales(self, layer: int) -> tuple[float, float]:
        names = (f"model.layers.{layer}.self_attn.{name}" for name in checkpoint.KV_SCALES)
        k, v = (self._stored(name).item() if name in self._source.tensors else 1 for name in names)
        return k, v

    def read(self, name: str) -> torch.Tensor:
        """In the file's own dtype, or in float32 if it is dequantised."""
        module = name.removesuffix(".weight")
        if (scheme := self._schemes.get(module)) is None:
            return self._stored(name)
        stored = {part: self._stored(f"{module}.{part}") for part in scheme.part_names}
        return scheme.dequantise(stored, self._shapes[name][1])

    def _stored(self, name: str) -> torch.Tensor:
        """It is mapped, so only the rows of a table that are used are read."""
        with safe_open(self._source.tensors[name].file, framework="pt") as reader:
            return reader.get_tensor(name)

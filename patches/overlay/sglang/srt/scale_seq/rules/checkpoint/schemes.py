"""The ways in which a linear layer's weight may be quantised, and what each stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

FLOATS = ("F32", "F16", "BF16")
ALL = 0  # in a span: the whole of that dimension
BLOCK, CHANNEL, TENSOR = (128, 128), (1, ALL), (ALL, ALL)
_CODES_PER_WORD = 8


class Stored(NamedTuple):
    """What one tensor of a file must be."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS  # as safetensors names them


class Scheme(NamedTuple):
    """A weight is a code times a scale. Codes of 8 bits are e4m3, and those of 4 are -8 to 7."""

    bits: int
    span: tuple[int, int]  # the rows and columns that share a scale
    scale_name: str = "weight_scale"
    has_input_scale: bool = False

    def __str__(self) -> str:
        how = {BLOCK: "by block", CHANNEL: "by channel", TENSOR: "by tensor"}.get(self.span)
        return f"{'FP8' if self.bits == 8 else 'W4A16'} {how or f'in groups of {self.span[1]}'}"

    @property
    def codes_name(self) -> str:
        return "weight" if self.bits == 8 else "weight_packed"

    def stored(self, rows: int, columns: int) -> dict[str, Stored]:
        """The tensors that stand for a weight of this shape, by the last part of their names."""
        down, across = self._span_of(rows, columns)
        scales = (1,) if self.span == TENSOR else (-(-rows // down), -(-columns // across))
        tensors = {"weight": Stored((rows, columns), ("F8_E4M3",))}
        if self.bits == 4:
            tensors = {
                "weight_packed": Stored((rows, -(-columns // _CODES_PER_WORD)), ("I32",)),
                "weight_shape": Stored((2,), ("I64", "I32")),
            }
        tensors[self.scale_name] = Stored(scales)
        return tensors | ({"input_scale": Stored((1,))} if self.has_input_scale else {})

    def dequantise(self, tensors: Mapping[str, Any], columns: int) -> Any:
        """The weight in float32, from torch tensors that are named as by `stored`."""
        codes, scales = tensors[self.codes_name], tensors[self.scale_name].float()
        if self.bits == 4:  # a word's lowest bits come first, and 8 has been added to each code
            shifts = codes.new_tensor(range(0, 32, self.bits))
            codes = ((codes[..., None] >> shifts) & 15).flatten(1)[:, :columns] - 8
        if self.span != TENSOR:
            down, across = self._span_of(len(codes), columns)
            scales = scales.repeat_interleave(down, 0).repeat_interleave(across, 1)
            scales = scales[: len(codes), :columns]
        return codes.float() * scales

    def _span_of(self, rows: int, columns: int) -> tuple[int, int]:
        return self.span[0] or rows, self.span[1] or columns

"""The ways in which a linear layer's weight may be quantised, and what each stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

FLOATS = ("F32", "F16", "BF16")
ALL = 0  # in a span: the whole of that dimension
BLOCK, CHANNEL, TENSOR = (128, 128), (1, ALL), (ALL, ALL)
_CODES_PER_WORD = 8
_ZEROS = "weight_zero_point"


class Stored(NamedTuple):
    """What one tensor of a file must be."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS  # as safetensors names them


class Scheme(NamedTuple):
    """A weight is `(code - zero) * scale`. Codes of 8 bits are e4m3, and their zero is 0."""

    bits: int
    span: tuple[int, int]  # the rows and columns that share a scale
    scale_name: str = "weight_scale"
    has_input_scale: bool = False
    has_zeros: bool = False  # else that of 4-bit codes is 8

    def __str__(self) -> str:
        how = {BLOCK: "by block", CHANNEL: "by channel", TENSOR: "by tensor"}.get(self.span)
        return f"{'FP8' if self.bits == 8 else 'W4A16'} {how or f'in groups of {self.span[1]}'}"

    @property
    def codes_name(self) -> str:
        return "weight" if self.bits == 8 else "weight_packed"

    @property
    def part_names(self) -> tuple[str, ...]:
        """Of the tensors that settle the weight."""
        return self.codes_name, self.scale_name, *[_ZEROS] * self.has_zeros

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
        if self.has_zeros:
            tensors[_ZEROS] = Stored((-(-rows // _CODES_PER_WORD), scales[-1]), ("I32",))
        tensors[self.scale_name] = Stored(scales)
        return tensors | ({"input_scale": Stored((1,))} if self.has_input_scale else {})

    def unpack(self, tensors: Mapping[str, Any], columns: int) -> tuple[Any, Any]:
        """4-bit codes, and a zero for each scale, from torch tensors named as by `stored`."""
        codes, scales = _nibbles(tensors[self.codes_name], columns), tensors[self.scale_name]
        if self.has_zeros:
            return codes, _nibbles(tensors[_ZEROS].T, len(codes)).T
        return codes, scales.new_full(scales.shape, 8)

    def dequantise(self, tensors: Mapping[str, Any], columns: int) -> Any:
        """The weight in float32."""
        codes = tensors[self.codes_name]
        down, across = self._span_of(len(codes), columns)

        def spread(values: Any) -> Any:
            if self.span == TENSOR:
                return values.float()
            repeated = values.float().repeat_interleave(down, 0).repeat_interleave(across, 1)
            return repeated[: len(codes), :columns]

        if self.bits == 4:
            nibbles, zeros = self.unpack(tensors, columns)
            codes = nibbles - spread(zeros)
        return codes.float() * spread(tensors[self.scale_name])

    def _span_of(self, rows: int, columns: int) -> tuple[int, int]:
        return self.span[0] or rows, self.span[1] or columns


def _nibbles(words: Any, count: int) -> Any:
    """The first `count` of each row. A word's lowest bits come first."""
    return ((words[..., None] >> words.new_tensor(range(0, 32, 4))) & 15).flatten(1)[:, :count]

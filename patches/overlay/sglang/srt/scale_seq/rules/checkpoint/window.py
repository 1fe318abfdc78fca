"""Which layers have a sliding window, as transformers' Qwen3 reads it. A window counts rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import values
from .errors import BadCheckpoint
from .values import Fields, shown

_FULL, _SLIDING = "full_attention", "sliding_attention"
# What transformers works out `layer_types` from, when that is absent.
_SOURCES = {"num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers"}


class Window(NamedTuple):
    rows: int  # that a row sees, itself included
    layers: tuple[int, ...]

    def reach(self, num_streams: int) -> int:
        """The earlier tokens that a token's first row sees any of, and at least one."""
        return max(-(-(self.rows - 1) // num_streams), 1)

    def as_fields(self, num_layers: int) -> dict[str, Any]:
        kinds = [_SLIDING if index in self.layers else _FULL for index in range(num_layers)]
        return {"use_sliding_window": True, "sliding_window": self.rows, "layer_types": kinds}

    def __str__(self) -> str:
        return f"a window of {self.rows} rows in layers {shown(self.layers)}"


def read_window(fields: Fields, num_layers: int) -> Window | None:
    """None if no layer has one. The fields are of the right kinds."""
    kinds = fields.get("layer_types")
    if kinds is None:
        kinds = _derived_types(fields, num_layers)
    if len(kinds) != num_layers:
        raise BadCheckpoint(
            f"layer_types has {len(kinds)} entries but num_hidden_layers is {num_layers} in "
            "config.json; remove layer_types, or correct the number"
        )
    for index, kind in enumerate(kinds):
        values.one_of(_FULL, _SLIDING).check(f"layer_types[{index}]", kind)
    layers = tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)
    if not layers:
        return None
    if _rows(fields) is None:
        raise BadCheckpoint(
            f"layer_types has {_SLIDING} in config.json, but there is no window; set "
            "use_sliding_window to true and sliding_window to its rows, or remove layer_types"
        )
    return Window(values.SIZE.check("sliding_window", _rows(fields)), layers)


def outdates_layer_types(stored: Fields, overrides: Fields) -> bool:
    """Whether transformers wrote `layer_types` from fields that the overrides change."""
    kinds = stored.get("layer_types")
    if not (_SOURCES & set(overrides) and isinstance(kinds, list)):
        return False
    if type(stored.get("max_window_layers", 0)) is not int:
        return False
    return kinds == _derived_types(stored, len(kinds))


def _rows(fields: Fields) -> Any:
    return fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None


def _derived_types(fields: Fields, num_layers: int) -> list[str]:
    first = num_layers if _rows(fields) is None else fields.get("max_window_layers", 28)
    return [_SLIDING if index >= first else _FULL for index in range(num_layers)]

"""The position scale: RoPE turns row j of the token at p as it would position (p * n + j) / scale.

So RoPE's own fields and `max_position_embeddings` mean what they do for the model that was
expanded. scale-seq 0.2 and earlier had no such field. They stored the scale as a linear RoPE
factor, and divided `max_position_embeddings` by it.
"""

from __future__ import annotations

from typing import Any

from .errors import BadCheckpoint
from .rope import ORIGINAL, SPELLINGS, read_rope, scaled_blocks
from .values import POSITIVE, Fields

FIELD = "scale_seq_position_scale"
_OUR_CONFIG_CLASS = "modeling_qwen3_scale_seq.Qwen3ScaleSeqConfig"  # published models have another
_DEMO_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the first demo had no model code


def read_position_scale(fields: Fields, num_streams: int) -> float:
    if _is_in_old_form(fields) and has_yarn(fields) and num_streams > 1:
        raise BadCheckpoint(
            "an earlier scale-seq made this checkpoint, and kept its position scale where YaRN now "
            f"stands in config.json; convert it with `scale-seq expand FOLDER NEW --streams "
            f"{num_streams} --position-scale {_old_scale(fields) or num_streams:g}`. That scale is "
            "n over the n of the model that it was expanded from"
        )
    return float(POSITIVE.or_null().check(FIELD, fields.get(FIELD)) or 1)


def has_yarn(fields: Fields) -> bool:
    return any(kind == "yarn" for kind, _ in scaled_blocks(fields).values())


def converted(fields: Fields, scale: float | None = None) -> dict[str, Any]:
    """The same model with its scale in our field. `scale` is for a config that has lost it."""
    scale = scale or _old_scale(fields)
    if not (_is_in_old_form(fields) and scale):
        return dict(fields)
    length = fields.get("max_position_embeddings", 32_768)
    if has_yarn(fields):  # it has taken the linear factor's place, or stands beside it
        linear = {name for name, (kind, _) in scaled_blocks(fields).items() if kind == "linear"}
        thetas = {name: {"rope_theta": fields[name].get("rope_theta")} for name in linear}
        rope = read_rope({**fields, **thetas}, length)
        was_divided = length * scale <= rope[ORIGINAL] * rope["factor"]  # else it has been raised
        length = round(length * scale) if was_divided else length
    else:
        rope = read_rope(fields, length)
        factor = rope.pop("factor", 1) / scale  # the source's own
        rope |= {"rope_type": "default"} if factor == 1 else {"factor": factor}
        length = length if ORIGINAL in rope else int(length * scale)
    others = {name: value for name, value in fields.items() if name not in SPELLINGS}
    return others | {"rope_parameters": rope, "max_position_embeddings": length, FIELD: scale}


def _is_in_old_form(fields: Fields) -> bool:
    is_ours = _OUR_CONFIG_CLASS in str(fields.get("auto_map"))
    return fields.get(FIELD) is None and (is_ours or fields.get("converted_from") == _DEMO_SOURCE)


def _old_scale(fields: Fields) -> float | None:
    """What the linear factor has beyond n was the source's own."""
    for kind, block in scaled_blocks(fields).values():
        factor, times = block.get("factor"), fields.get("scale_seq_times")
        if kind == "linear" and POSITIVE.fits(factor) and isinstance(times, int | float):
            return float(min(block["factor"], times + 1))
    return None

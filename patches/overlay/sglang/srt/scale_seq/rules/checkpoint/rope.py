"""RoPE's settings, which a config can spell in several places at once."""

from __future__ import annotations

from typing import Any

from .errors import BadCheckpoint
from .values import FLAG, NUMBER, OBJECT, POSITIVE, Fields, shown

_TYPES = ("default", "linear", "yarn")
_BLOCKS = ("rope_parameters", "rope_scaling")
_THETA, ORIGINAL = "rope_theta", "original_max_position_embeddings"
SPELLINGS = (*_BLOCKS, _THETA)
_DEFAULT_THETA = 10_000.0
# With the value that transformers takes for an absent one.
_YARN_OPTIONS = {"beta_fast": 32, "beta_slow": 1, "mscale": None, "mscale_all_dim": None}
# Other engines read these, and transformers' Qwen3 does not. Each is neutral at this value.
_UNIMPLEMENTED = {
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
    "mrope_interleaved": False,
    "mrope_section": [],
    "partial_rotary_factor": 1,
}


def read_rope(fields: Fields, max_position_embeddings: int) -> dict[str, Any]:
    """The one `rope_parameters` that all the spellings come to.

    transformers lets `rope_scaling` replace `rope_parameters` whole, and so loses the theta of a
    config to which YaRN was added by hand. Here the theta stays.
    """
    scalings = {
        name: _scaling(name, block, fields, max_position_embeddings)
        for name, block in _blocks(fields).items()
    }
    unscaled = {"rope_type": "default"}
    if scalings.get("rope_parameters") == unscaled:  # as every saved config has it
        del scalings["rope_parameters"]
    scaling, theta = _agreed(scalings) or unscaled, _theta(fields) or _DEFAULT_THETA
    if scaling["rope_type"] == "yarn" and theta == 1:
        raise BadCheckpoint("YaRN cannot scale a rope_theta of 1; correct it in config.json")
    return {**scaling, _THETA: theta}


def merged(stored: Fields, overrides: Fields) -> dict[str, Any]:
    """Both configs in one. An override takes its setting's place, however either spells it.

    A block that names a type, or is null, replaces the scaling. Any other changes only its entries.
    """
    if overrides.keys().isdisjoint(SPELLINGS):
        return {**stored, **overrides}
    fields = {name: value for name, value in stored.items() if name not in SPELLINGS}
    fields |= overrides
    new_blocks = _blocks(overrides)
    switched_off = not new_blocks and not overrides.keys().isdisjoint(_BLOCKS)
    if not (switched_off or any(map(_names_type, new_blocks.values()))):
        changes = {key: value for block in new_blocks.values() for key, value in block.items()}
        fields |= dict.fromkeys(_BLOCKS)
        for name, (_, block) in scaled_blocks(stored).items():
            fields[name] = {key: value for key, value in block.items() if key != _THETA} | changes
        if not _blocks(fields):
            fields |= new_blocks
    if _theta(overrides) is None and (theta := _theta(stored)) is not None:
        fields[_THETA] = theta
    return fields


def scaled_blocks(fields: Fields) -> dict[str, tuple[str, Fields]]:
    """Those that ask for more than plain RoPE, each with its type."""
    typed = {name: (_type(name, block), block) for name, block in _blocks(fields).items()}
    return {name: pair for name, pair in typed.items() if pair[0]}


def _blocks(fields: Fields) -> dict[str, Fields]:
    return {name: OBJECT.check(name, fields[name]) for name in _BLOCKS if fields.get(name)}


def _agreed(spellings: Fields) -> Any:
    """The value of a setting that is given in all these places, or None if there are none."""
    places = list(spellings)
    for place in places[1:]:
        if spellings[place] != spellings[places[0]]:
            raise BadCheckpoint(
                f"{places[0]} is {shown(spellings[places[0]])} but {place} is "
                f"{shown(spellings[place])} in config.json; keep the one that you mean"
            )
    return spellings[places[0]] if places else None


def _theta(fields: Fields) -> float | None:
    places = {"": fields} | {f"{name}.": block for name, block in _blocks(fields).items()}
    given = {prefix + _THETA: place[_THETA] for prefix, place in places.items() if _THETA in place}
    # A null stands for nothing only beside a value: alone, it is no reason to assume the default.
    given = {name: value for name, value in given.items() if value is not None} or given
    theta = _agreed({name: POSITIVE.check(name, value) for name, value in given.items()})
    return None if theta is None else float(theta)


def _names_type(block: Fields) -> bool:
    return "rope_type" in block or "type" in block


def _type(name: str, block: Fields) -> Any:
    """None for plain RoPE."""
    found = _agreed({f"{name}.{key}": block[key] for key in ("rope_type", "type") if key in block})
    return None if found == "default" else found


def _scaling(
    name: str, block: Fields, fields: Fields, max_position_embeddings: int
) -> dict[str, Any]:
    for key, value in block.items():
        if isinstance(value, dict) or (
            key in _UNIMPLEMENTED and value not in (None, _UNIMPLEMENTED[key])
        ):
            raise BadCheckpoint(
                f"{name}.{key} is {shown(value)} in config.json, and such RoPE is not supported; "
                "remove it only if the model was trained without it"
            )
    rope_type, factor = _type(name, block) or "default", block.get("factor")
    if rope_type not in _TYPES:
        raise BadCheckpoint(
            f"RoPE of type {shown(rope_type)} in {name} is not supported; "
            f"use a rope_type of {', '.join(_TYPES)}"
        )
    if rope_type == "default":
        if factor not in (None, 1):
            raise BadCheckpoint(f"{name} would ignore its factor; remove it, or set its rope_type")
        return {"rope_type": rope_type}
    if "factor" not in block:
        raise BadCheckpoint(f'{name} is {rope_type} without a factor; add one, as in "factor": 4.0')

    scaling: dict[str, Any] = {"rope_type": rope_type}
    lengths = {f"{name}.{ORIGINAL}": block[ORIGINAL]} if ORIGINAL in block else {}
    if rope_type == "yarn" and ORIGINAL in fields:
        lengths[ORIGINAL] = fields[ORIGINAL]
    if original := _agreed({key: POSITIVE.check(key, value) for key, value in lengths.items()}):
        scaling[ORIGINAL] = original
    if rope_type == "yarn":
        original = scaling.setdefault(ORIGINAL, max_position_embeddings)
        factor = max_position_embeddings / original if factor is None else factor
        scaling |= _yarn_options(name, block)
    return scaling | {"factor": float(POSITIVE.check(f"{name}.factor", factor))}


def _yarn_options(name: str, block: Fields) -> dict[str, Any]:
    """Those that differ from their defaults, so that equal settings compare equal."""
    options: dict[str, Any] = {}
    for key, default in _YARN_OPTIONS.items():
        if NUMBER.or_null().check(f"{name}.{key}", block.get(key)) not in (None, 0, default):
            options[key] = block[key]
    if (magnitude := block.get("attention_factor")) is not None:
        options["attention_factor"] = float(POSITIVE.check(f"{name}.attention_factor", magnitude))
    if not FLAG.or_null().check(f"{name}.truncate", block.get("truncate", True)):
        options["truncate"] = False
    return options

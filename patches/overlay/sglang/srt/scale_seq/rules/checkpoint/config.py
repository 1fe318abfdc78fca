"""What config.json means: what transformers' Qwen3 takes it to mean, plus `scale_seq_times`."""

from __future__ import annotations

import dataclasses
from typing import Any

from . import position_scale, values
from .errors import BadCheckpoint
from .quantisation import FIELD, Quantisation, read_quantisation
from .rope import merged, read_rope
from .unimplemented import refuse_unimplemented
from .values import FLAG, INTEGER, NUMBER, SIZE, TEXT, Fields, Kind, shown
from .window import Window, outdates_layer_types, read_window

ARCHITECTURE = "Qwen3ScaleSeqForCausalLM"
CLASSIFIER = "Qwen3ScaleSeqForSequenceClassification"
MODEL_TYPE = "qwen3_scale_seq"
MAX_STREAMS = 64

_EPSILON = Kind(
    "a positive number such as 1e-06", lambda eps: type(eps) is float and values.POSITIVE.fits(eps)
)
_DTYPE = values.one_of("bfloat16", "float16", "float32", "float64", "half", "float", "double")
_NAMES = values.list_of(TEXT, "a list of strings")

# The fields that shape the model, with transformers' defaults.
_SHAPE: dict[str, tuple[Kind, Any]] = {
    "vocab_size": (SIZE, 151_936),
    "hidden_size": (SIZE, 4096),
    "intermediate_size": (SIZE, 22_016),
    "num_hidden_layers": (values.whole(1, 4096), 32),
    "num_attention_heads": (SIZE, 32),
    "num_key_value_heads": (SIZE.or_null(), 32),
    "head_dim": (SIZE, 128),
    "max_position_embeddings": (SIZE, 32_768),
    "rms_norm_eps": (_EPSILON, 1e-6),
    "tie_word_embeddings": (FLAG, False),
    "attention_bias": (FLAG, False),
}
# sglang takes the context from the first of these, ahead of max_position_embeddings.
_CONTEXT_FIELDS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length")
# sglang reads these, and they leave the model as it is. It gets to see no other field.
_FOR_SGLANG = {
    **dict.fromkeys(_CONTEXT_FIELDS, values.POSITIVE),
    **dict.fromkeys(("dtype", "torch_dtype"), _DTYPE),
    **dict.fromkeys(("bos_token_id", "pad_token_id"), INTEGER),
    **dict.fromkeys(("is_matryoshka", "enable_lm_head_fp32", "enable_lm_head_output_fp32"), FLAG),
    "eos_token_id": values.TOKEN_IDS,
    "matryoshka_dimensions": values.list_of(SIZE, "a list of sizes"),
}
# transformers refuses a config in which one of these is of another kind.
_OTHERS = {
    "architectures": _NAMES,
    "attention_dropout": NUMBER,
    "hidden_act": TEXT,
    "initializer_range": Kind("a number such as 0.02", lambda value: type(value) is float),
    "layer_types": _NAMES.or_null(),
    "max_window_layers": INTEGER,
    "rope_parameters": values.OBJECT.or_null(),
    "sliding_window": INTEGER.or_null(),
    "use_cache": FLAG,
    "use_sliding_window": FLAG,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A config that the model implements. The names are transformers'."""

    model_type: str
    scale_seq_times: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    attention_bias: bool
    rope_parameters: dict[str, Any]
    for_sglang: dict[str, Any]
    stored_quantization: dict[str, Any] | None = None  # under this name, sglang does not read it
    window: Window | None = None
    scale_seq_position_scale: float = 1.0
    labels: list[str] | None = None  # of a classifier, such as a reward model

    @property
    def num_streams(self) -> int:
        return self.scale_seq_times + 1

    @property
    def context_tokens(self) -> int:
        """As sglang derives it: a factor stretches it unless the original length is stated."""
        given = (self.for_sglang[name] for name in _CONTEXT_FIELDS if name in self.for_sglang)
        rope = self.rope_parameters
        factor = 1 if "original_max_position_embeddings" in rope else rope.get("factor", 1)
        return int(factor * next(given, self.max_position_embeddings))

    def as_fields(self) -> dict[str, Any]:
        """A config.json that says each thing once, and nothing else.

        Stored pages are named by it, so a new field must be absent at its neutral value.
        """
        fields = dataclasses.asdict(self)
        for_sglang = fields.pop("for_sglang")
        if self.scale_seq_position_scale == 1:
            del fields[position_scale.FIELD]
        if self.labels:
            fields["id2label"] = dict(enumerate(self.labels))
        else:
            del fields["labels"]
        if window := fields.pop("window"):
            fields |= window.as_fields(self.num_hidden_layers)
        return {"architectures": [ARCHITECTURE], **for_sglang, **fields}


def describes_scale_seq(fields: Fields) -> bool:
    """Whether these rules are the ones to judge a config."""
    model_type = fields.get("model_type")
    return (
        any(name in str(fields.get("architectures")) for name in (ARCHITECTURE, CLASSIFIER))
        or model_type == MODEL_TYPE
        or (model_type == "qwen3" and bool(fields.get("scale_seq_times")))
    )


def quantisation_of(config: Config) -> Quantisation | None:
    """None for plain weights. A transformers config serves too, even another model's."""
    if not (fields := getattr(config, "stored_quantization", None)):
        return None
    return read_quantisation(fields, config.num_hidden_layers, not config.tie_word_embeddings)


def with_overrides(stored: Fields, overrides: Fields) -> dict[str, Any]:
    """The config.json that one would write to the same end as `--json-model-override-args`."""
    if outdates_layer_types(stored, overrides):
        stored = {**stored, "layer_types": None}
    if position_scale.has_yarn(overrides):
        stored = position_scale.converted(stored)
    return merged(stored, overrides)


def check_config(fields: Fields) -> Config:
    for name, kind in _OTHERS.items():
        if name in fields:
            kind.check(name, fields[name])
    if not {ARCHITECTURE, CLASSIFIER} & set(fields.get("architectures", ())):
        raise BadCheckpoint(
            f"architectures is {shown(fields.get('architectures'))} in config.json; a Hidden "
            f'Decoding checkpoint needs ["{ARCHITECTURE}"], or for a reward model ["{CLASSIFIER}"]'
        )
    model_type = values.one_of(MODEL_TYPE, "qwen3").check("model_type", fields.get("model_type"))
    shape = _read_shape(fields)
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        raise BadCheckpoint(f"hidden_act {shown(fields['hidden_act'])} is not supported; use silu")
    own = ("scale_seq_times", position_scale.FIELD)
    extras = {name: value for name, value in fields.items() if name not in own}
    refuse_unimplemented(extras, shape | {"hidden_act": "silu"})
    times = _read_extra_tables(fields)
    if CLASSIFIER in fields["architectures"]:
        shape |= {"labels": _read_labels(fields), "tie_word_embeddings": False}
    config = Config(
        model_type=model_type,
        scale_seq_times=times,
        scale_seq_position_scale=position_scale.read_position_scale(fields, times + 1),
        rope_parameters=read_rope(fields, shape["max_position_embeddings"]),
        for_sglang={
            name: kind.check(name, fields[name])
            for name, kind in _FOR_SGLANG.items()
            if fields.get(name) is not None
        },
        stored_quantization=fields.get(FIELD) or None,
        window=read_window(fields, shape["num_hidden_layers"]),
        **shape,
    )
    quantisation_of(config)
    return config


def check_same_settings(served: Fields, new: Fields) -> None:
    """An update changes tensors only, so a checkpoint with another RoPE would answer wrongly."""
    times, served_times = new.get("scale_seq_times"), served["scale_seq_times"]
    if times is not None and (times := _read_extra_tables(new)) != served_times:
        raise BadCheckpoint(
            f"the new checkpoint has n={times + 1} (scale_seq_times {times}), but the server runs "
            f"with n={served_times + 1}; restart it on the new checkpoint"
        )
    identity = {name: served[name] for name in ("architectures", "model_type", "scale_seq_times")}
    if served.get("labels"):
        identity["architectures"] = [CLASSIFIER]
    config = check_config({**new, **identity})
    if config.stored_quantization and not served.get("stored_quantization"):
        raise BadCheckpoint(
            f"the new checkpoint is quantised ({FIELD}), but the server runs with plain weights; "
            "restart it on the new checkpoint"
        )
    rope = read_rope({"rope_parameters": served["rope_parameters"]}, 1)
    running = {position_scale.FIELD: 1.0, **served, "rope_parameters": rope}
    names = ["rms_norm_eps", "tie_word_embeddings"]
    if _rotation(running) != _rotation(vars(config)):
        names += ["rope_parameters", position_scale.FIELD]
    for name in names:
        if getattr(config, name) != running[name]:
            raise BadCheckpoint(
                f"{name} is {getattr(config, name)} in the new config.json, but the server runs "
                f"with {running[name]}; restart it on the new checkpoint"
            )
    if config.window != (window := read_window(served, served["num_hidden_layers"])):
        raise BadCheckpoint(
            f"the new config.json has {config.window or 'no window'}, but the server runs with "
            f"{window or 'none'}; restart it on the new checkpoint"
        )


def _rotation(fields: Fields) -> tuple[Any, ...]:
    """Equal for settings that turn every row alike: a linear factor does what the scale does."""
    rope, scale = fields["rope_parameters"], fields[position_scale.FIELD]
    if rope["rope_type"] == "yarn":
        return rope, scale
    return rope["rope_theta"], scale * rope.get("factor", 1)


def _read_extra_tables(fields: Fields) -> int:
    times = fields.get("scale_seq_times")
    if type(times) not in (int, float) or times not in range(MAX_STREAMS):
        raise BadCheckpoint(
            f"scale_seq_times is {shown(times) if 'scale_seq_times' in fields else 'absent'} in "
            "config.json; set it to the number of extra embedding tables, a whole number from 0 "
            f"to {MAX_STREAMS - 1}"
        )
    return int(fields["scale_seq_times"])


def _read_labels(fields: Fields) -> list[str]:
    """transformers leaves them out of the file if they are its default two."""
    if fields.get(FIELD):
        raise BadCheckpoint("a quantised classifier is not supported; serve its plain weights")
    count = SIZE.check("num_labels", fields.get("num_labels", 2))
    given = values.OBJECT.or_null().check("id2label", fields.get("id2label")) or {}
    names = {str(index): str(name) for index, name in given.items()}
    return [names.get(str(index), f"LABEL_{index}") for index in range(len(names) or count)]


def _read_shape(fields: Fields) -> dict[str, Any]:
    shape = {
        name: kind.check(name, fields.get(name, default))
        for name, (kind, default) in _SHAPE.items()
    }
    num_heads = shape["num_attention_heads"]
    num_kv_heads = shape["num_key_value_heads"] = shape["num_key_value_heads"] or num_heads
    if num_heads % num_kv_heads:
        raise BadCheckpoint(
            f"num_attention_heads ({num_heads}) is no multiple of num_key_value_heads "
            f"({num_kv_heads}); correct them in config.json"
        )
    if shape["head_dim"] % 2:
        raise BadCheckpoint(f"head_dim {shape['head_dim']} is not supported; RoPE needs it even")
    return shape

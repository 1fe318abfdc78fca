"""Read a Hidden Decoding checkpoint's config.json, without transformers.

These are the server's rules, in `config.patch`, for a command that cannot import sglang.
`tests/server/test_checkpoints.py` holds both to the same verdicts.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scale_seq.errors import ToolError

ARCHITECTURE = "Qwen3ScaleSeqForCausalLM"
MODEL_TYPES = ("qwen3_scale_seq", "qwen3")
MAX_SCALE_SEQ_TIMES = 63
ROPE_TYPES = ("default", "linear", "yarn")
_TOKENIZER_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelConfig:
    num_streams: int
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_tokens: int
    tied_head: bool = False
    attention_bias: bool = False

    def table_shapes(self) -> Shapes:
        """The embedding tables, in stream order."""
        extra = (f"scale_seq_embed_tokens_list.{i}" for i in range(self.num_streams - 1))
        shape = (self.vocab_size, self.hidden_size)
        return {f"model.{name}.weight": shape for name in ("embed_tokens", *extra)}

    def body_shapes(self) -> Shapes:
        """Every weight but the embedding tables and the head."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        query, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        attention = {
            "q": (query, hidden),
            "k": (kv, hidden),
            "v": (kv, hidden),
            "o": (hidden, query),
        }
        layer: Shapes = {
            **{f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()},
            "self_attn.q_norm.weight": (self.head_dim,),
            "self_attn.k_norm.weight": (self.head_dim,),
            "mlp.gate_proj.weight": (mlp, hidden),
            "mlp.up_proj.weight": (mlp, hidden),
            "mlp.down_proj.weight": (hidden, mlp),
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        if self.attention_bias:
            layer |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
        layers = {
            f"model.layers.{index}.{name}": shape
            for index in range(self.num_layers)
            for name, shape in layer.items()
        }
        return {**layers, "model.norm.weight": (hidden,)}


def read_json_object(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text(encoding="utf-8")
        if text.startswith("\ufeff"):  # transformers cannot read such a file.
            raise ToolError(f"{file} begins with a byte-order mark. Save it as UTF-8 without one.")
        value = json.loads(text)
    except FileNotFoundError:
        raise ToolError(f"{file} is missing. Name the folder that holds the checkpoint.") from None
    except UnicodeDecodeError:
        raise ToolError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ToolError(f"{file} is not valid JSON ({error}). Fix it or fetch it again.") from None
    if not isinstance(value, dict):
        raise ToolError(f"{file} does not hold a JSON object. Fetch it again.")
    return value


def read_model_config(folder: Path) -> ModelConfig:
    file = folder / "config.json"
    raw = read_json_object(file)
    if raw.get("architectures") != [ARCHITECTURE] or raw.get("model_type") not in MODEL_TYPES:
        raise ToolError(
            f"{file} has architectures {raw.get('architectures')} and model_type "
            f"{raw.get('model_type')!r}. A Hidden Decoding checkpoint needs ['{ARCHITECTURE}'], "
            f"with {' or '.join(map(repr, MODEL_TYPES))}."
        )
    if feature := _unsupported_feature(raw):
        raise ToolError(f"{file} asks for {feature}. The server refuses that: serve one without.")
    _check_numbers(file, raw)
    for other in filter(Path.is_file, (folder / name for name in _TOKENIZER_FILES)):
        read_json_object(other)

    def whole(key: str, default: int | None = None, low: int = 1, high: int = 2**31) -> int:
        value: Any = default if raw.get(key) is None else raw[key]
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            found = "absent" if value is None else json.dumps(value)
            raise ToolError(
                f"{key} in {file} is {found}. Give a whole number from {low} to {high}."
            )
        return int(value)

    # The defaults are those of transformers' Qwen3Config.
    return ModelConfig(
        num_streams=whole("scale_seq_times", low=0, high=MAX_SCALE_SEQ_TIMES) + 1,
        num_layers=whole("num_hidden_layers", high=4096),
        hidden_size=whole("hidden_size"),
        intermediate_size=whole("intermediate_size"),
        num_heads=whole("num_attention_heads"),
        num_kv_heads=whole("num_key_value_heads", whole("num_attention_heads")),
        head_dim=whole("head_dim", 128),
        vocab_size=whole("vocab_size"),
        max_tokens=whole("max_position_embeddings", 32768),
        tied_head=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
    )


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings, from any of their spellings."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    base = {"rope_theta": raw["rope_theta"]} if "rope_theta" in raw else {}
    return {"rope_type": rope.get("type", "default"), **base, **rope}


def _check_numbers(file: Path, raw: dict[str, Any]) -> None:
    rope = _rope(raw)
    numbers = rope | {"rms_norm_eps": raw.get("rms_norm_eps", 1e-6)}
    for key in ("rope_theta", "factor", "original_max_position_embeddings", "rms_norm_eps"):
        value = numbers.get(key, 1)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ToolError(f"{key} in {file} is {value!r}. Give a positive number.")
    if rope["rope_type"] == "default" and rope.get("factor", 1) != 1:
        raise ToolError(f"RoPE in {file} would ignore its factor. Remove it, or set its rope_type.")


def _unsupported_feature(raw: dict[str, Any]) -> str | None:
    rope = _rope(raw)
    rope_type = rope["rope_type"]
    if rope_type not in ROPE_TYPES:
        return f"RoPE of type {rope_type!r} (supported: {', '.join(ROPE_TYPES)})"
    if (rope.get("partial_rotary_factor") or raw.get("partial_rotary_factor") or 1) != 1:
        return "RoPE on part of each head"
    if _has_sliding_layers(raw):
        return "sliding-window attention"
    if raw.get("hidden_act", "silu") != "silu":
        return f"the activation {raw['hidden_act']!r} (supported: silu)"
    return "quantised weights" if raw.get("quantization_config") else None


def _has_sliding_layers(raw: dict[str, Any]) -> bool:
    kinds = raw["layer_types"] if isinstance(raw.get("layer_types"), list) else []
    if raw.get("is_hybrid_swa") or any(kind != "full_attention" for kind in kinds):
        return True
    first_sliding, num_layers = raw.get("max_window_layers", 28), raw.get("num_hidden_layers")
    if not raw.get("use_sliding_window") or raw.get("sliding_window", 4096) is None:
        return False
    return (
        isinstance(first_sliding, int)
        and isinstance(num_layers, int)
        and first_sliding < num_layers
    )

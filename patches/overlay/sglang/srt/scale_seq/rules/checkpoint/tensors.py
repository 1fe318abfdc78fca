"""Which tensors a checkpoint must hold. A transformers config serves as a `Config` here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .config import Config, quantisation_of
from .errors import BadCheckpoint
from .schemes import Stored

FIRST_TABLE = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE_HEAD = "score.weight"  # a classifier has it instead
EXTRA_TABLES = "scale_seq_embed_tokens_list"
KV_SCALES = ("k_scale", "v_scale")
_ROWS_COMPARED = 256  # of a tied head and its table


class Arrays(NamedTuple):
    """The caller's array library: the server has torch, and `doctor` has numpy."""

    framework: str  # as safetensors calls it
    to_bfloat16: Callable[[Any], Any]


def table_names(config: Config) -> list[str]:
    """The embedding tables, in stream order."""
    extra = range(getattr(config, "scale_seq_times", 0))  # a draft is a plain Qwen3
    return [FIRST_TABLE, *(f"model.{EXTRA_TABLES}.{index}.weight" for index in extra)]


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Of the plain model, which a quantised checkpoint stands for."""
    hidden, mlp, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    q_width, kv_width = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    attention = {
        "q_proj": (q_width, hidden),
        "k_proj": (kv_width, hidden),
        "v_proj": (kv_width, hidden),
        "o_proj": (hidden, q_width),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_norm.weight": (head_dim,),
        "self_attn.k_norm.weight": (head_dim,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    for name, shape in attention.items():
        layer[f"self_attn.{name}.weight"] = shape
        if config.attention_bias:
            layer[f"self_attn.{name}.bias"] = shape[:1]
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    shapes |= dict.fromkeys([*table_names(config), HEAD], (config.vocab_size, hidden))
    if labels := getattr(config, "labels", None):
        del shapes[HEAD]
        shapes[SCORE_HEAD] = (len(labels), hidden)
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def stored_tensors(config: Config) -> dict[str, Stored]:
    """What the files hold."""
    tensors = {name: Stored(shape) for name, shape in tensor_shapes(config).items()}
    if quantisation := quantisation_of(config):
        for module, scheme in quantisation.schemes.items():
            parts = scheme.stored(*tensors.pop(f"{module}.weight").shape)
            tensors |= {f"{module}.{name}": part for name, part in parts.items()}
        for index in range(config.num_hidden_layers * quantisation.has_kv_scales):
            tensors |= {f"model.layers.{index}.self_attn.{kv}": Stored((1,)) for kv in KV_SCALES}
    return tensors


def is_derived(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies, which the config already fixes."""
    return name.endswith("rotary_emb.inv_freq")


def check_tensor(shapes: dict[str, tuple[int, ...]], name: str, shape: Sequence[int]) -> None:
    if name not in shapes:
        raise BadCheckpoint(f"{name} has no place in this model; remove it, or correct config.json")
    if (tuple(shape) or (1,)) != shapes[name]:  # a single scale may be stored either way
        raise BadCheckpoint(
            f"{name} has shape {list(shape)}, but config.json calls for {list(shapes[name])}"
        )


def check_tie(config: Config, tensors: Mapping[str, Any], arrays: Arrays) -> None:
    """A tied head that is given along with its table must be the same."""
    if not (config.tie_word_embeddings and HEAD in tensors and FIRST_TABLE in tensors):
        return
    num_rows = min(_ROWS_COMPARED, config.vocab_size)
    head, table = (arrays.to_bfloat16(tensors[name][:num_rows]) for name in (HEAD, FIRST_TABLE))
    if not (head == table).all():
        raise BadCheckpoint(
            f"{HEAD} differs from {FIRST_TABLE}, but config.json ties them; "
            "set tie_word_embeddings to false, or remove the head"
        )

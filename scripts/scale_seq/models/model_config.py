"""A Hidden Decoding checkpoint's config.json, as the server's rules read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scale_seq.models.rules import checkpoint, reporting

ARCHITECTURE: str = checkpoint.ARCHITECTURE

Shapes = dict[str, tuple[int, ...]]

# Our names for the rules' fields, which are transformers'.
_NAMES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "tied_head": "tie_word_embeddings",
    "attention_bias": "attention_bias",
}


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
    # All of RoPE's settings in one `rope_parameters`, however the file spells them.
    rope: dict[str, Any] = field(default_factory=lambda: {"rope_type": "default"}, compare=False)
    quantization_config: dict[str, Any] | None = field(default=None, compare=False)
    window: Any = None  # the rules' `Window`, if any layer has one

    def for_rules(self) -> Any:
        """The shape, as the rules about tensors take it."""
        fields = {theirs: getattr(self, ours) for ours, theirs in _NAMES.items()}
        identity = {"architectures": [ARCHITECTURE], "model_type": checkpoint.MODEL_TYPE}
        with reporting():
            return checkpoint.check_config(
                {**fields, **identity, "scale_seq_times": self.num_streams - 1}
                | {"quantization_config": self.quantization_config}
            )

    def quantisation(self) -> Any:
        """The rules' `Quantisation`, or None for plain weights."""
        return checkpoint.quantisation_of(self.for_rules())

    def table_shapes(self) -> Shapes:
        """The embedding tables, in stream order."""
        names = checkpoint.table_names(self.for_rules())
        return dict.fromkeys(names, (self.vocab_size, self.hidden_size))

    def body_shapes(self) -> Shapes:
        """Every weight but the embedding tables and the head."""
        others = {*self.table_shapes(), checkpoint.HEAD}
        shapes = checkpoint.tensor_shapes(self.for_rules())
        return {name: shape for name, shape in shapes.items() if name not in others}


def read_json_object(file: Path) -> dict[str, Any]:
    with reporting():
        return checkpoint.read_config_file(file)


def check_fields(fields: dict[str, Any]) -> ModelConfig:
    """`fields` are those of a config.json."""
    with reporting():
        config = checkpoint.check_config(fields)
    return ModelConfig(
        num_streams=config.num_streams,
        max_tokens=config.context_tokens,
        rope=config.rope_parameters,
        quantization_config=config.stored_quantization,
        window=config.window,
        **{ours: getattr(config, theirs) for ours, theirs in _NAMES.items()},
    )


def read_model_config(folder: Path, file_name: str = checkpoint.CONFIG_FILE) -> ModelConfig:
    config = check_fields(read_json_object(folder / file_name))
    with reporting():
        checkpoint.check_side_files(folder)
    return config

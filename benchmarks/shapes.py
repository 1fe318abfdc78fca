"""The shapes of Qwen3 models, as folders for `--load-format dummy`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HEAD_SIZE = 128
VOCAB_SIZE = 151_936
CONTEXT_TOKENS = 131_072

# Values for `quantization_config`.
FP8_BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head"],
}

_CONFIG_MODULE = "configuration_qwen3_scale_seq"
_CONFIG_SOURCE = """\
from transformers import Qwen3Config


class Qwen3ScaleSeqConfig(Qwen3Config):
    model_type = "qwen3_scale_seq"
"""


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int = 8
    is_tied: bool = True
    vocab_size: int = VOCAB_SIZE

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each of a layer's."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.query_heads * HEAD_SIZE, self.kv_heads * HEAD_SIZE
        return {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, mlp),
            "mlp.up_proj": (hidden, mlp),
            "mlp.down_proj": (mlp, hidden),
        }

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_attention_heads": self.query_heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_SIZE,
            "vocab_size": self.vocab_size,
            "tie_word_embeddings": self.is_tied,
        }

    def write(self, folder: Path, streams: int) -> Path:
        """Write the config, with no weights or tokenizer, and return `folder`.

        One stream gives plain Qwen3, which stock sglang loads. More give the layout of the
        published checkpoints, whose `auto_map` is how the published patch finds a config class.
        """
        if streams < 1:
            raise ValueError(f"a model has at least 1 stream, not {streams}")
        config = self.fields | {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "max_position_embeddings": CONTEXT_TOKENS,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1_000_000.0,
            "torch_dtype": "bfloat16",
        }
        if self.vocab_size == VOCAB_SIZE:
            config |= {"bos_token_id": 151_643, "eos_token_id": 151_645}
        folder.mkdir(parents=True, exist_ok=True)
        if streams > 1:
            config |= {
                "architectures": ["Qwen3ScaleSeqForCausalLM"],
                "model_type": "qwen3_scale_seq",
                "scale_seq_times": streams - 1,
                "auto_map": {"AutoConfig": f"{_CONFIG_MODULE}.Qwen3ScaleSeqConfig"},
            }
            (folder / f"{_CONFIG_MODULE}.py").write_text(_CONFIG_SOURCE)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return folder


QWEN3_8B = Shape("8b", 36, 4096, 12288, 32, is_tied=False)  # that of the published checkpoints
SHAPES = {
    shape.name: shape
    for shape in (
        QWEN3_8B,
        Shape("4b", 36, 2560, 9728, 32),
        Shape("1.7b", 28, 2048, 6144, 16),
        Shape("0.6b", 28, 1024, 3072, 16),
        Shape("tiny", 2, 128, 256, 2, kv_heads=1),  # so that the host's work is what is timed
    )
}

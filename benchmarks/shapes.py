"""The 8B shape of the published checkpoints, as a folder for `--load-format dummy`."""

import json
from pathlib import Path

LAYERS = 36
HIDDEN_SIZE = 4096
MLP_SIZE = 12288
QUERY_HEADS = 32
KV_HEADS = 8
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


def write_8b_shape(folder: Path, streams: int) -> Path:
    """Write the config, with no weights or tokenizer, and return `folder`.

    One stream gives plain Qwen3, which stock sglang loads. More give the layout of the published
    checkpoints, whose `auto_map` is how the published patch finds a config class.
    """
    if streams < 1:
        raise ValueError(f"a model has at least 1 stream, not {streams}")
    config: dict[str, object] = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": MLP_SIZE,
        "num_attention_heads": QUERY_HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": CONTEXT_TOKENS,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 151_643,
        "eos_token_id": 151_645,
    }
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

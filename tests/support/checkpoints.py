"""Tiny random checkpoints, written without sglang or a download."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

BYTE_TOKENS = 256  # ids below this are bytes; prompts draw from them
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 301  # neither a multiple of 64 nor of a TP size
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    # So low that most features turn between neighbouring rows.
    "rope_parameters": {"rope_type": "default", "rope_theta": 10.0},
    "eos_token_id": BYTE_TOKENS,
}
# The default of 0.02 gives so flat a model that swapped streams stay within the GPU's tolerance.
WEIGHT_STD = 0.06
# Sharp attention, so that it matters which row stands where.
QK_NORM_GAIN = 1.2


def table_name(stream):
    if stream == 0:
        return "model.embed_tokens.weight"
    return f"model.scale_seq_embed_tokens_list.{stream - 1}.weight"


def make_config(streams, **overrides):
    return {
        "architectures": ["Qwen3ScaleSeqForCausalLM"],
        "model_type": "qwen3_scale_seq",
        "scale_seq_times": streams - 1,
        "dtype": "bfloat16",
        **SHAPE,
        **overrides,
    }


def body_config(config):
    """The plain Qwen3 that runs over the rows."""
    ours = ("architectures", "model_type", "auto_map", "scale_seq_times", "dtype", "torch_dtype")
    return Qwen3Config(**json.loads(json.dumps({k: v for k, v in config.items() if k not in ours})))


def make_tensors(config, seed=0):
    """Random weights, every table different. They are exact in bfloat16."""
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in Qwen3ForCausalLM(body_config(config)).state_dict().items()}
    for stream in range(1, config.get("scale_seq_times", 0) + 1):
        shapes[table_name(stream)] = shapes[table_name(0)]
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        tensor = WEIGHT_STD * torch.randn(shape, generator=generator)
        if name.endswith("norm.weight"):
            tensor += config.get("qk_norm_gain", QK_NORM_GAIN) if "self_attn" in name else 1.0
        tensors[name] = tensor.bfloat16()
    return tensors


def write_tokenizer(folder):
    """One token a byte, and a ChatML template."""
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([f"<{i}>" for i in range(tokenizer.get_vocab_size(), VOCAB_SIZE)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[0], chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def write_files(folder, config, tensors, shards=1):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        places = {name: files[i % shards] for i, name in enumerate(tensors)}
        for file in files:
            save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(folder)
    return folder


def write_checkpoint(folder, streams, *, seed=0, shards=1, **overrides):
    config = make_config(streams, **overrides)
    return write_files(folder, config, make_tensors(config, seed), shards)

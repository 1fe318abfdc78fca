"""Tiny quantised checkpoints, each beside the plain one that it stands for.

The plain weights are codes times scales, taken before anything is packed or named.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from support.checkpoints import SHAPE, make_config, make_tensors, write_files

E4M3 = torch.float8_e4m3fn
# Several blocks and groups each way, also on each of two ranks.
WIDE = {"hidden_size": 256, "intermediate_size": 512}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "group_size": None}
_INT4 = _FP8 | {"num_bits": 4, "type": "int", "actorder": "static"}
KV_SCHEME = _FP8 | {"strategy": "tensor"}
# V is this much larger with KV scales, and o_proj this much smaller. Unscaled, it overflows FP8.
_V_GAIN = 4096
# With FP8 inputs and KV together, the usual head turns bfloat16 noise alone into a gap of 0.07.
_FP8_HEAD_GAIN = 0.55


class Way(NamedTuple):
    """A group of compressed-tensors, as llm-compressor writes it."""

    span: tuple  # the rows and columns of one scale. None is all of them.
    weights: dict
    inputs: dict | None = None

    def group(self, targets):
        return {
            "format": "float-quantized" if self.inputs else "pack-quantized",
            "input_activations": self.inputs,
            "output_activations": None,
            "targets": targets,
            "weights": self.weights,
        }


def w4a16(size, symmetric=True):
    strategy = "group" if size else "channel"
    return Way(
        (1, size), _INT4 | {"strategy": strategy, "group_size": size, "symmetric": symmetric}
    )


_DYNAMIC = _FP8 | {"dynamic": True}
FP8_CHANNEL = Way((1, None), _FP8 | {"strategy": "channel"}, _DYNAMIC | {"strategy": "token"})
FP8_STATIC = Way((None, None), _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"})
FP8_BLOCK = Way(
    (128, 128),
    _FP8 | {"strategy": "block", "block_structure": [128, 128]},
    _DYNAMIC | {"strategy": "group", "group_size": 128},
)


@dataclass
class Recipe:
    """`ways` go by a pattern that is searched for in a module's name. The first that fits holds."""

    ways: dict
    config: dict
    scale_name: str = "weight_scale"
    shape: dict = field(default_factory=lambda: WIDE)

    def way_of(self, module):
        return next((way for key, way in self.ways.items() if re.search(key, module)), None)

    @property
    def has_kv_scales(self):
        return bool(self.config.get("kv_cache_scheme"))


def by_block(skipped=(), **fields):
    """As Qwen publishes it. `skipped` are patterns, which `fields` must spell for the server."""
    config = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    config |= {"weight_block_size": [128, 128], **fields}
    return Recipe({**dict.fromkeys(skipped), "_proj": FP8_BLOCK}, config, "weight_scale_inv")


def compressed(usual, others=None, skipped=(), kv_scales=False):
    """`others` and `skipped` go by patterns, and every other projection goes the `usual` way."""
    others = others or {}
    groups = [usual.group(["Linear"]), *(way.group([f"re:.*{key}"]) for key, way in others.items())]
    formats = {group["format"] for group in groups}
    config = {
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "global_compression_ratio": None,
        "ignore": [*(f"re:.*{key}" for key in skipped), *["lm_head"] * ("lm_head" not in others)],
        "kv_cache_scheme": KV_SCHEME if kv_scales else None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
    }
    return Recipe({**dict.fromkeys(skipped), **others, "_proj": usual}, config)


BLOCKS = by_block([r"1\.mlp"], modules_to_not_convert=["lm_head", "model.layers.1.mlp"])
BY_TENSOR = Recipe(
    {"_proj": FP8_STATIC},
    {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
)
FP8_MIX = compressed(
    FP8_CHANNEL,
    {r"0\.self_attn": FP8_STATIC, r"0\.mlp": FP8_BLOCK},
    skipped=[r"1\.self_attn\.[qkv]_proj"],
    kv_scales=True,
)
W4_MIX = compressed(
    w4a16(128),
    {
        r"0\.self_attn\.[qo]": w4a16(32, symmetric=False),
        r"0\.self_attn\.[kv]": w4a16(32),
        r"1\.self_attn": w4a16(64),
        r"1\.mlp": w4a16(None, symmetric=False),
    },
    skipped=[r"1\.self_attn\.k_proj"],
    kv_scales=True,
)
W4 = compressed(w4a16(128), kv_scales=True)
# Each kernel, under both kinds of parallel layer.
EVERY_KERNEL = compressed(
    w4a16(128, symmetric=False),
    {r"0\.self_attn": FP8_BLOCK, r"1\.self_attn": FP8_STATIC, r"1\.mlp": w4a16(None)},
    kv_scales=True,
)


def kv_scales(layer):
    return 0.013 + 0.005 * layer, (0.011 + 0.003 * layer) * _V_GAIN


def quantise(weight, way, generator):
    """The codes, zeros and scales, and the weight. Neighbouring scales differ up to threefold."""
    rows, columns = weight.shape
    down, across = way.span[0] or rows, way.span[1] or columns
    draws = torch.rand(-(-rows // down), -(-columns // across), generator=generator)

    def spread(values):
        return torch.kron(values.float(), torch.ones(down, across))[:rows, :columns]

    zeros = torch.zeros_like(draws)
    if not way.weights["symmetric"]:
        zeros = torch.randint(-4, 4, draws.shape, generator=generator)
    if way.inputs:
        codes = (weight / weight.abs().max() * 448).to(E4M3).float()
    else:
        codes = (weight / weight.std() * 3 + spread(zeros)).round().clamp(-8, 7)
    centred = codes - spread(zeros)
    scales = ((0.5 + draws) * weight.std() / centred.std()).bfloat16()
    return codes, zeros, scales, centred * spread(scales)


def make(recipe, streams, seed=0):
    """The plain config and tensors, and the quantised tensors."""
    config = make_config(streams, **recipe.shape)
    plain, stored = make_tensors(config, seed), {}
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in plain.items():
        module, _, part = name.rpartition(".")
        if tensor.ndim == 2 and "embed" not in name:  # as sharp as the usual checkpoint
            usual = SHAPE["intermediate_size" if "down_proj" in name else "hidden_size"]
            tensor = tensor * (1 if "o_proj" in name else (usual / tensor.shape[1]) ** 0.5)
        if module == "lm_head" and any(way and way.inputs for way in recipe.ways.values()):
            tensor = tensor * _FP8_HEAD_GAIN
        if recipe.has_kv_scales and module.endswith("v_proj"):
            tensor = tensor * _V_GAIN
        if recipe.has_kv_scales and name.endswith("o_proj.weight"):
            tensor = tensor / _V_GAIN
        if part != "weight" or not (way := recipe.way_of(module)) or "norm" in name:
            plain[name] = stored[name] = tensor
            continue
        codes, zeros, scales, plain[name] = quantise(tensor.float(), way, generator)
        stored[f"{module}.{recipe.scale_name}"] = scales[0] if way == FP8_STATIC else scales
        if way == FP8_STATIC:
            stored[f"{module}.input_scale"] = torch.tensor([0.02])
        if way.inputs:
            stored[name] = codes.to(E4M3)
        else:
            stored[f"{name}_packed"] = pack_to_int32(codes.to(torch.int8), 4).contiguous()
            stored[f"{name}_shape"] = torch.tensor(codes.shape)
        if not way.weights["symmetric"]:
            stored[f"{name}_zero_point"] = pack_to_int32(zeros.to(torch.int8), 4, 0).contiguous()
    for layer in range(config["num_hidden_layers"] * recipe.has_kv_scales):
        for name, scale in zip(("k_scale", "v_scale"), kv_scales(layer), strict=True):
            stored[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor([scale])
    return config, plain, stored


def plain_twin(model):
    return model.with_name(f"{model.name}-dequantised")


def write(folder, recipe, streams=2, shards=3):
    """A weight and its scale lie in different shards. The reference reads `plain_twin(folder)`."""
    config, plain, stored = make(recipe, streams)
    write_files(plain_twin(folder), config, plain)
    return write_files(folder, config | {"quantization_config": recipe.config}, stored, shards)

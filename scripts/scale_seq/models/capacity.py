"""Work out how many tokens the KV pool holds, by the steps that the server takes.

tests/server/test_capacity.py holds the static fraction and the page size to a real launch.
"""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, fields

from scale_seq.errors import ToolError
from scale_seq.models.model_config import ModelConfig
from scale_seq.models.rules import checkpoint

GIB = 2**30
_BYTES_PER_VALUE = 2  # bfloat16. FP8 has half.
_CUDA_CONTEXT_GIB = 1.0  # What the driver and the CUDA context take before sglang looks.
_PAGE_ROWS = 128
_PREFILL_GRAPH_ROWS = (*range(32, 256, 32), *range(256, 2049, 128))
# The rows of one forward pass: (cards below this many GiB, rows).
_FORWARD_ROWS = ((35, 2048), (60, 4096), (160, 8192), (math.inf, 16384))


@dataclass(frozen=True)
class Flags:
    """The server's flags that bear on what fits."""

    context_length: int | None = None
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    tp_size: int = 1
    mem_fraction_static: float | None = None
    swa_full_tokens_ratio: float | None = None
    disable_hybrid_swa_memory: bool = False

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    def __str__(self) -> str:
        """Those that were given, as the server takes them."""
        given = [(f.name, getattr(self, f.name)) for f in fields(self)]
        return " ".join(
            f"--{name.replace('_', '-')}" + f" {shlex.quote(str(value))}" * (value is not True)
            for name, value in given
            if value != getattr(DEFAULTS, name)
        )


DEFAULTS = Flags()


def check_split(config: ModelConfig, tp_size: int) -> None:
    def splits(size: int) -> bool:
        shares_kv = config.num_kv_heads % size == 0 or size % config.num_kv_heads == 0
        return shares_kv and config.num_heads % size == 0 == config.intermediate_size % size

    if not splits(tp_size):
        sizes = ", ".join(map(str, filter(splits, range(1, min(config.num_heads, 64) + 1))))
        raise ToolError(f"--tp-size {tp_size} does not divide this model. Use one of {sizes}.")


def kv_bytes_per_token(config: ModelConfig, flags: Flags = DEFAULTS) -> int:
    """On each card."""
    num_kv_heads = max(config.num_kv_heads // flags.tp_size, 1)
    values_per_row = config.num_layers * 2 * num_kv_heads * config.head_dim
    value_bytes = 1 if flags.has_fp8_kv else _BYTES_PER_VALUE
    return config.num_streams * values_per_row * value_bytes


def host_table_bytes(config: ModelConfig) -> int:
    """The embedding tables, which are in pinned host memory."""
    return config.num_streams * config.vocab_size * config.hidden_size * _BYTES_PER_VALUE


def gpu_weight_bytes(config: ModelConfig, flags: Flags = DEFAULTS) -> int:
    """The body and the head, on each card. A tied head is a copy of the first table."""
    num_bytes = config.vocab_size * config.hidden_size * _BYTES_PER_VALUE // flags.tp_size
    schemes = checkpoint.gpu_schemes(config.for_rules(), flags.tp_size)
    plain_bytes = 1 if flags.quantization and not config.quantization_config else _BYTES_PER_VALUE
    for name, shape in config.body_shapes().items():
        is_kv = ".k_proj." in name or ".v_proj." in name
        num_parts = min(flags.tp_size, config.num_kv_heads) if is_kv else flags.tp_size
        if len(shape) == 1:
            num_bytes += shape[0] * _BYTES_PER_VALUE
        elif scheme := schemes.get(name.removesuffix(".weight")):
            num_scales = math.prod(scheme.stored(*shape)[scheme.scale_name].shape)
            scale_bytes = num_scales * (_BYTES_PER_VALUE if scheme.bits == 4 else 4)
            num_bytes += (math.prod(shape) * scheme.bits // 8 + scale_bytes) // num_parts
        else:
            num_bytes += math.prod(shape) // num_parts * plain_bytes
    return num_bytes


def can_load(config: ModelConfig, card_gib: float, flags: Flags) -> bool:
    """sglang holds all the plain weights in bfloat16 before `--quantization` acts on any."""
    plain_bytes = gpu_weight_bytes(config, Flags(tp_size=flags.tp_size))
    return plain_bytes < (card_gib - _CUDA_CONTEXT_GIB) * GIB


def page_tokens(config: ModelConfig) -> int:
    return _PAGE_ROWS // config.num_streams if _PAGE_ROWS % config.num_streams == 0 else 16


def _forward_tokens(config: ModelConfig, card_gib: float) -> int:
    return next(rows for limit, rows in _FORWARD_ROWS if card_gib < limit) // config.num_streams


def chunk(config: ModelConfig, card_gib: float) -> int:
    """The default --chunked-prefill-size."""
    page = page_tokens(config)
    return max(_forward_tokens(config, card_gib) // page, 1) * page


def static_fraction(config: ModelConfig, card_gib: float, flags: Flags = DEFAULTS) -> float:
    """The card's share for weights and the pool: sglang's reserve, at our default budgets."""
    if flags.mem_fraction_static is not None:
        return flags.mem_fraction_static
    n, chunk_tokens = config.num_streams, chunk(config, card_gib)
    largest_decode_graph = min(2048 // n, 256, _forward_tokens(config, card_gib) // 4)
    prefill_graphs = {min(-(-rows // n), chunk_tokens) for rows in _PREFILL_GRAPH_ROWS}
    reserve_mib = 512 + 1.5 * max(chunk_tokens * n, 2048) + 128 * flags.tp_size
    reserve_mib += 2 * largest_decode_graph + 8 * len(prefill_graphs)
    if card_gib > 60:
        reserve_mib = max(reserve_mib, 10 * 1024)
    return round(1 - reserve_mib / 1024 / card_gib, 3)


def estimate_pool_tokens(config: ModelConfig, card_gib: float, flags: Flags = DEFAULTS) -> int:
    """Tokens in the pool of idle cards whose total memory, as nvidia-smi has it, is given."""
    if not can_load(config, card_gib, flags):
        return 0
    static_bytes = (card_gib - _CUDA_CONTEXT_GIB) * GIB * static_fraction(config, card_gib, flags)
    pool_bytes, page = static_bytes - gpu_weight_bytes(config, flags), page_tokens(config)
    return max(0, int(pool_bytes // kv_bytes_per_token(config, flags)) // page * page)

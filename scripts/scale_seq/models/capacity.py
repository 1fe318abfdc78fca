"""Work out how many tokens the KV pool holds, by the steps that the server takes.

tests/launch/test_capacity.py holds the static fraction and the page size to a real launch.
"""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeAlias

from scale_seq.errors import ToolError
from scale_seq.models.rules import budgets, cards, checkpoint, features, kv, pool_split

Config: TypeAlias = checkpoint.Config

GIB = 2**30
_BYTES_PER_VALUE = 2  # bfloat16
_CUDA_CONTEXT_GIB = 1.0  # What the driver and the CUDA context take before sglang looks.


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

    def __str__(self) -> str:
        """Those that were given, as the server takes them."""
        given = [(f.name, getattr(self, f.name)) for f in fields(self)]
        return " ".join(
            f"--{name.replace('_', '-')}" + f" {shlex.quote(str(value))}" * (value is not True)
            for name, value in given
            if value != getattr(DEFAULTS, name)
        )


DEFAULTS = Flags()


class Host(NamedTuple):
    """Where the server will run, as far as that is known."""

    card_gib: float | None = None  # None without a GPU
    card: cards.Card = cards.Card(cards.HOPPER)

    def launch(self, config: Config, flags: Flags) -> features.Launch:
        is_quantised, has_window = bool(config.stored_quantization), config.window is not None
        return features.Launch(flags, bool(self.card_gib), is_quantised, has_window)


ANY_HOST = Host()


def check_split(config: Config, tp_size: int) -> None:
    def splits(size: int) -> bool:
        fewer, more = sorted((config.num_key_value_heads, size))
        shares_kv = more % fewer == 0
        return (
            shares_kv and config.num_attention_heads % size == 0 == config.intermediate_size % size
        )

    if not splits(tp_size):
        sizes = ", ".join(map(str, filter(splits, range(1, 65))))
        raise ToolError(f"--tp-size {tp_size} does not divide this model. Use one of {sizes}.")


def kv_bytes_per_token(config: Config, flags: Flags = DEFAULTS) -> int:
    """On each card."""
    num_kv_heads = max(config.num_key_value_heads // flags.tp_size, 1)
    bits, num_vectors = kv.bits_of(flags.kv_cache_dtype), config.num_streams * num_kv_heads
    return config.num_hidden_layers * 2 * kv.slot_bytes(bits, num_vectors, config.head_dim)


def host_table_bytes(config: Config) -> int:
    """The embedding tables, which are in pinned host memory."""
    return config.num_streams * config.vocab_size * config.hidden_size * _BYTES_PER_VALUE


def gpu_weight_bytes(config: Config, flags: Flags = DEFAULTS, host: Host = ANY_HOST) -> int:
    """The body and the head, on each card. A tied head is a copy of the first table."""
    at_load = flags.quantization and not config.stored_quantization
    plan = checkpoint.fp8_at_load if at_load else checkpoint.gpu_schemes
    schemes, shapes = plan(config, flags.tp_size, host.card), checkpoint.tensor_shapes(config)
    num_bytes = 0
    for name in shapes.keys() - checkpoint.table_names(config):
        shape, is_kv = shapes[name], ".k_proj." in name or ".v_proj." in name
        num_parts = min(flags.tp_size, config.num_key_value_heads) if is_kv else flags.tp_size
        if len(shape) == 1:
            num_bytes += shape[0] * _BYTES_PER_VALUE
        elif scheme := schemes.get(name.removesuffix(".weight")):
            num_scales = math.prod(scheme.stored(*shape)[scheme.scale_name].shape)
            scale_bytes = num_scales * 4  # float32, or a scale and a zero in bfloat16
            num_bytes += (math.prod(shape) * scheme.bits // 8 + scale_bytes) // num_parts
        else:
            num_bytes += math.prod(shape) // num_parts * _BYTES_PER_VALUE
    return num_bytes


class Pools(NamedTuple):
    """Of a model with a sliding window. The bytes are on each card."""

    full_tokens: int
    window_tokens: int
    full_bytes: int  # of a token, in the layers without a window
    window_bytes: int
    most_held: int  # of the window pool's tokens, by a request that decodes

    def request_bytes(self, num_tokens: int) -> int:
        return num_tokens * self.full_bytes + min(num_tokens, self.most_held) * self.window_bytes

    def requests_at_once(self, num_tokens: int) -> int:
        in_window_pool = self.window_tokens // min(num_tokens, self.most_held)
        return min(self.full_tokens // num_tokens, in_window_pool)


class Estimate:
    """For idle cards whose total memory, as nvidia-smi has it, is the host's."""

    def __init__(self, config: Config, host: Host, flags: Flags = DEFAULTS) -> None:
        assert host.card_gib is not None
        self.config, self.host, self.flags, self.card_gib = config, host, flags, host.card_gib
        self.budgets = budgets.Budgets(config.num_streams, host.card_gib)
        self.page_tokens = self.budgets.page_size
        self.chunk_tokens = budgets.whole_pages(self.budgets.forward_tokens, self.page_tokens)
        self.token_bytes = kv_bytes_per_token(config, flags)
        self.weight_bytes = gpu_weight_bytes(config, flags, host)

    @property
    def can_load(self) -> bool:
        """sglang holds all the plain weights in bfloat16 before `--quantization` acts on any."""
        plain_bytes = gpu_weight_bytes(self.config, Flags(tp_size=self.flags.tp_size), self.host)
        return plain_bytes < (self.card_gib - _CUDA_CONTEXT_GIB) * GIB

    @property
    def static_fraction(self) -> float:
        """The card's share for weights and the pool: sglang's reserve, at our default budgets."""
        if self.flags.mem_fraction_static is not None:
            return self.flags.mem_fraction_static
        num_rows = budgets.activation_rows(self.chunk_tokens, self.config.num_streams)
        num_prefill_graphs = len(self.budgets.prefill_graphs(self.chunk_tokens))
        reserve_mib = 512 + 1.5 * num_rows + 128 * self.flags.tp_size
        reserve_mib += 2 * self.budgets.largest_decode_graph + 8 * num_prefill_graphs
        if self.card_gib > 60:
            reserve_mib = max(reserve_mib, 10 * 1024)
        return round(1 - reserve_mib / 1024 / self.card_gib, 3)

    @property
    def pool_tokens(self) -> int:
        """With one pool for all layers."""
        static_bytes = (self.card_gib - _CUDA_CONTEXT_GIB) * GIB * self.static_fraction
        num_pages = int((static_bytes - self.weight_bytes) // self.token_bytes) // self.page_tokens
        return max(num_pages, 0) * self.page_tokens if self.can_load else 0

    @property
    def window_pools(self) -> Pools | None:
        """None if the server would have one pool for all layers."""
        config, flags, launch = self.config, self.flags, self.host.launch(self.config, self.flags)
        feature = features.WINDOW_POOL
        if not (config.window and feature.is_on(launch)) or any(feature.obstacles(launch)):
            return None
        reach = config.window.reach(config.num_streams)
        if reach >= (flags.context_length or config.context_tokens):
            return None
        window_bytes = self.token_bytes // config.num_hidden_layers * len(config.window.layers)
        full_bytes = self.token_bytes - window_bytes
        split = pool_split.PoolSplit(
            full_bytes, window_bytes, reach, self.page_tokens, self.chunk_tokens
        )
        if flags.swa_full_tokens_ratio is not None:
            split = split._replace(ratio=flags.swa_full_tokens_ratio)
        sizes = split.fitting(self.pool_tokens * self.token_bytes)
        return Pools(*sizes, full_bytes, window_bytes, split.most_held)

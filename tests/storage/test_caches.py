"""Every cache class frees whole wide slots: all rows of a token, and none of its neighbour's.

The soak and the limits drive the classes that a server can have. Here each class is given a wide
pool in this process, where its rows can be marked and counted.
"""

import importlib
from array import array
from types import SimpleNamespace

import pytest
import torch

from support import soak
from support.checkpoints import write_checkpoint
from support.loading import single_rank
from support.server import Server

STREAMS, KV_HEADS, HEAD_DIM = 4, 2, 8
POOL, WINDOW = 48, 8
FULL_LAYER, WINDOW_LAYER = 0, 1
WIDE = {"dtype": torch.float32, "head_num": STREAMS * KV_HEADS, "head_dim": HEAD_DIM}


def mem_cache(module):
    return importlib.import_module(f"sglang.srt.mem_cache.{module}")


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank")
    with single_rank(write_checkpoint(folder / "model", STREAMS), folder):
        yield


class WidePool:
    """A real pool and allocator, written and read through the attention backend's view."""

    def __init__(self, sliding):
        if sliding:
            self.pool = mem_cache("swa_memory_pool").SWAKVPool(
                size=POOL,
                size_swa=POOL,
                page_size=1,
                swa_attention_layer_ids=[WINDOW_LAYER],
                full_attention_layer_ids=[FULL_LAYER],
                device="cpu",
                **WIDE,
            )
            self.allocator = mem_cache("allocator.swa").SWATokenToKVPoolAllocator(
                POOL, POOL, 1, torch.float32, "cpu", self.pool, need_sort=False
            )
        else:
            self.pool = mem_cache("memory_pool").MHATokenToKVPool(
                POOL, 1, layer_num=2, device="cpu", enable_memory_saver=False, **WIDE
            )
            self.allocator = mem_cache("allocator").TokenToKVPoolAllocator(
                POOL, torch.float32, "cpu", self.pool, need_sort=False
            )
        self.sliding = sliding

    def places(self, slots):
        """Each K and V buffer, as [slots, n, heads, head_dim], and where `slots` lie in it."""
        from sglang.srt.scale_seq.attention.base import RowBackend

        backend = SimpleNamespace(
            token_to_kv_pool=self.pool,
            num_streams=STREAMS,
            num_kv_heads=KV_HEADS,
            head_dim=HEAD_DIM,
        )
        for layer in (FULL_LAYER, WINDOW_LAYER):
            windowed = self.sliding and layer == WINDOW_LAYER
            index = self.allocator.translate_loc_from_full_to_swa(slots) if windowed else slots
            yield from ((buffer, index) for buffer in RowBackend.slots(backend, layer))

    def take(self, num_tokens, mark):
        slots = self.allocator.alloc(num_tokens)
        assert slots is not None, "the pool has too few free slots"
        for buffer, index in self.places(slots):
            buffer[index] = mark
        return slots

    def rows_marked(self, mark):
        """In each buffer."""
        buffers = (buffer for buffer, _ in self.places(torch.tensor([0])))
        return [int((buffer == mark).flatten(2).all(-1).sum()) for buffer in buffers]


def make_cache(name, wide):
    requests = mem_cache("memory_pool").ReqToTokenPool(4, POOL, "cpu", enable_memory_saver=False)
    params = mem_cache("cache_init_params").CacheInitParams(
        False, requests, wide.allocator, 1, sliding_window_size=WINDOW if wide.sliding else None
    )
    if name == "UnifiedRadixCache" and hasattr(params, "tree_slots"):
        static = mem_cache("static_kv_storage")
        shape = static.StaticPoolShape(
            has_window=wide.sliding,
            has_state=False,
            token_capacity=POOL,
            window=params.sliding_window_size,
        )
        storage = static.kv_storage_of(requests, wide.allocator, shape=shape)
        params.tree_slots = tuple(storage.tree_slots())
    elif name == "UnifiedRadixCache":
        kinds = mem_cache("unified_cache.components").ComponentType
        params.tree_components = (kinds.FULL, kinds.SWA) if wide.sliding else (kinds.FULL,)
    module = name.replace("RadixCache", "_radix_cache").lstrip("_").lower()
    return getattr(pytest.importorskip(f"sglang.srt.mem_cache.{module}"), name)(params)


@pytest.mark.parametrize(
    ("name", "sliding"),
    [
        ("RadixCache", False),
        ("UnifiedRadixCache", False),
        ("UnifiedRadixCache", True),
        ("SWARadixCache", True),
    ],
)
def test_eviction_frees_whole_slots(rank, monkeypatch, name, sliding):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python")
    wide, calls = WidePool(sliding), mem_cache("base_prefix_cache")
    cache = make_cache(name, wide)
    pairs = [(wide.take(1, mark=1), wide.take(1, mark=2)) for _ in range(POOL // 2)]
    cached = torch.cat([slot for slot, _ in pairs])  # every other slot; the rest stay in use
    key = mem_cache("radix_cache").RadixKey(array("q", range(len(cached))))
    cache.insert(calls.InsertParams(key=key, value=cached))
    assert wide.allocator.available_size() == 0

    cache.evict(calls.EvictParams(num_tokens=len(cached)))

    assert wide.allocator.available_size() == len(cached)
    wide.take(len(cached), mark=3)
    rows = [len(cached) * STREAMS] * 4
    assert [wide.rows_marked(mark) for mark in (1, 2, 3)] == [[0] * 4, rows, rows]


def test_slots_that_leave_the_window_are_freed_whole_and_only_there(rank):
    """What every sliding-window cache, the chunk cache included, does as a request grows."""
    wide = WidePool(sliding=True)
    old, recent = wide.take(POOL - WINDOW, mark=1), wide.take(WINDOW, mark=2)

    wide.allocator.free_swa(old)

    assert (wide.allocator.full_available_size(), wide.allocator.swa_available_size()) == (
        0,
        len(old),
    )
    reused = wide.allocator.swa_attn_allocator.alloc(len(old))
    for buffer, _ in list(wide.places(recent))[2:]:
        buffer[reused] = 3
    num_rows = len(old) * STREAMS
    assert wide.rows_marked(1) == [num_rows, num_rows, 0, 0]
    assert wide.rows_marked(2) == [WINDOW * STREAMS] * 4
    assert wide.rows_marked(3) == [0, 0, num_rows, num_rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--disable-radix-cache", "--page-size 1 --disable-overlap-schedule"]
)
def test_a_soak_loses_no_slot(tmp_path, flags):
    model = write_checkpoint(tmp_path / "model", 2)
    with Server(model, tmp_path, f"{soak.FLAGS['cpu']} {flags}", env=soak.ENV) as server:
        soak.short_soak(server, num_requests=300, seed=2)

"""`python compile_for.py MAJOR MINOR` compiles what a server on that card would launch.

Triton gets a driver that only names the card, and launches nothing. The last line of the output
has each kernel's largest need of shared memory, and the kernels that race on their registers.
"""

import contextlib
import itertools
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang.srt.scale_seq.kernels import pdl
from sglang.srt.scale_seq.rules import kv
from sglang.srt.scale_seq.rules.cards import Card

CARD = Card((int(sys.argv[1]), int(sys.argv[2])))
STREAMS, HEADS, KV_HEADS, HIDDEN, MLP, PAGE = 8, 32, 8, 4096, 12288, 16
FP8, NUM_SMS = torch.float8_e4m3fn, 108
KV_DTYPES = [torch.bfloat16, torch.float8_e5m2, *([FP8] if CARD.runs_e4m3("triton") else [])]
shared_bytes, racing = {}, set()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def races(ttgir):
    """Whether a loop writes an operand's registers while Hopper's tensor cores still read them.

    A full wait must follow the dot, or come before the operand is made again.
    """
    for _, loop in re.findall(r"^( +)%\S+ = scf\.for ((?:.*\n)+?)\1}", ttgir, re.MULTILINE):
        for dot in re.finditer(r"warp_group_dot (%[\w#]+),.*isAsync = true.* : tensor<", loop):
            if "pendings = 0" not in loop[dot.end() :] + loop.partition(f"{dot[1]} = ")[0]:
                return True
    return False


@contextlib.contextmanager
def on_the_card():
    target, run = GPUTarget("cuda", int("".join(sys.argv[1:3])), 32), triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        name = f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}"
        shared_bytes[name] = max(shared_bytes.get(name, 0), compiled.metadata.shared)
        if races(compiled.asm["ttgir"]):
            racing.add(name)

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(pdl, "is_hopper_or_later", lambda _: CARD.capability >= (9, 0)),
        mock.patch.multiple(
            torch.cuda,
            get_device_capability=lambda *_: CARD.capability,
            get_device_properties=lambda _: SimpleNamespace(multi_processor_count=NUM_SMS),
        ),
    ):
        yield


def backend_of(kind, head_dim, kv_dtype):
    """Its own `__init__` and `plan` choose the settings. Its parent's needs a runner."""
    from sglang.srt.scale_seq.attention.cascade import CascadeBackend

    def set_sizes(self, _):
        vars(self).update(device=None, deterministic=False, num_sms=NUM_SMS, head_dim=head_dim)
        vars(self).update(num_heads=HEADS, num_kv_heads=KV_HEADS, page_rows=PAGE * STREAMS)
        vars(self).update(dtype=torch.bfloat16, kv_cache_dtype=kv_dtype, query_dtype=torch.bfloat16)
        vars(self).update(num_streams=STREAMS, step_rows=STREAMS, page_size=PAGE)
        self.slot_bytes = kv.slot_bytes(4, STREAMS * KV_HEADS, head_dim)

    with mock.patch.object(CascadeBackend, "__init__", set_sizes):
        return kind(SimpleNamespace(scale_seq_calibration=None))


def attend(plan, head_dim, kv_dtype, num_requests, rows_each, window=None, q_dtype=torch.bfloat16):
    from sglang.srt.scale_seq.attention.base import RowBatch

    starts = torch.arange(num_requests + 1, dtype=torch.int32) * rows_each
    batch = RowBatch(ints(num_requests, 64), ints(num_requests) + 4096, starts, rows_each, window)
    shape = (num_requests * rows_each, HEADS, head_dim)
    cache = tuple(empty(2, 4, PAGE * STREAMS, KV_HEADS, head_dim, dtype=kv_dtype))
    plan(batch)(empty(*shape, dtype=q_dtype), cache, empty(*shape))


def attention():
    from sglang.srt.scale_seq.attention.cascade import plan_cascade
    from sglang.srt.scale_seq.attention.triton import TritonBackend

    for head_dim, kv_dtype in [(64, KV_DTYPES[0]), *itertools.product([128], KV_DTYPES)]:
        plan = backend_of(TritonBackend, head_dim, kv_dtype).plan
        attend(plan, head_dim, kv_dtype, 2, STREAMS)  # a decode step, whose keys are split
        attend(plan, head_dim, kv_dtype, 1, 4096)
    plan = backend_of(TritonBackend, 128, KV_DTYPES[0]).plan
    attend(plan, 128, KV_DTYPES[0], 1, 4096, window=512)

    def cascade(batch):
        return plan_cascade(plan, batch, ints(8), ints(8), PAGE * STREAMS, KV_HEADS, 2, 4)

    attend(cascade, 128, KV_DTYPES[0], 8, STREAMS)


def beside_fa3():
    from sglang.srt.scale_seq.attention import fa3

    if not (CARD.runs("fa3", "auto") and CARD.is_hopper):
        return
    with mock.patch.object(fa3, "import_fa3"):
        backend, rounded = (backend_of(fa3.Fa3Backend, 128, each) for each in (KV_DTYPES[0], FP8))
    for num_requests in (1, 16):
        attend(backend.plan, 128, KV_DTYPES[0], num_requests, STREAMS)
    attend(backend.plan_last_layer, 128, KV_DTYPES[0], 1, 4096)
    backend.step_rows = 2
    attend(backend.plan, 128, KV_DTYPES[0], 1, 2)
    attend(rounded.plan_last_layer, 128, FP8, 1, 4096, q_dtype=FP8)


def four_bits():
    from sglang.srt.scale_seq.attention import fa3
    from sglang.srt.scale_seq.int4.fa3 import Int4Fa3Backend
    from sglang.srt.scale_seq.int4.read_kernels import unpack_pages
    from sglang.srt.scale_seq.int4.store_kernel import rotate_and_pack
    from sglang.srt.scale_seq.int4.triton import Int4TritonBackend

    for head_dim in (64, 128):
        backend = backend_of(Int4TritonBackend, head_dim, torch.uint8)
        attend(backend.plan, head_dim, torch.int16, 2, STREAMS)
        attend(backend.plan, head_dim, torch.int16, 1, 4096, window=512)
        cache = tuple(empty(2, 4, backend.slot_words, dtype=torch.int16))
        rotate_and_pack(
            empty(16, HEADS + 2 * KV_HEADS, head_dim),
            tuple(empty(2, head_dim)),
            1e-6,
            empty(16, head_dim // 2, 2, dtype=torch.float32),
            cache,
            torch.zeros(2, dtype=torch.long),
            empty(KV_HEADS, head_dim, dtype=torch.float32),
            empty(2 * KV_HEADS + 1, head_dim, head_dim, dtype=torch.float16),
            backend.layout,
        )
    if CARD.runs("fa3", "int4") and CARD.is_hopper:
        with mock.patch.object(fa3, "import_fa3"):
            backend = backend_of(Int4Fa3Backend, 128, torch.uint8)
        attend(backend.plan_last_layer, 128, torch.int16, 1, 4096)
        unpack_pages(cache, ints(4), ints(1), backend.layout, 128, torch.bfloat16)


def around_attention():
    from sglang.srt.scale_seq.kernels.gather import gather_rows
    from sglang.srt.scale_seq.kernels.page_table import fill_page_table
    from sglang.srt.scale_seq.kernels.rotate_and_store import rotate_and_store
    from sglang.srt.scale_seq.kernels.shared_prefix import find_shared_prefixes

    ids = torch.zeros(2, dtype=torch.long)
    gather_rows(empty(STREAMS, 16, HIDDEN), ids, 0)
    for window in (None, (ints(3), 64)):
        fill_page_table(ints(2, 64), ints(2), ints(4, 1024), ids, ids, PAGE, STREAMS, window)
    find_shared_prefixes(ints(256, 64), ints(256), PAGE * STREAMS, STREAMS, *ints(3, 256))
    qkv, turns = empty(16, HEADS + 2 * KV_HEADS, 128), empty(16, 64, 2, dtype=torch.float32)
    for kv_dtype, norms in zip(
        KV_DTYPES, [(None, None), *[tuple(empty(2, 128))] * 2], strict=False
    ):
        cache = tuple(empty(2, 4, STREAMS, KV_HEADS, 128, dtype=kv_dtype))
        rotate_and_store(qkv, norms, 1e-6, turns, cache, ids, torch.bfloat16)


def adapters():
    from sglang.srt.scale_seq.kernels.lora import LoraSlots, expand, shrink

    for num_rows, gated in itertools.product((8, 4096), (False, True)):
        a, b = empty(2, 2, 64, HIDDEN), empty(2, 64, 2 * MLP)
        slots = LoraSlots(a, b, ints(2), (MLP, MLP), ints(4096), STREAMS, False)
        expand(empty(num_rows, 2 * MLP), shrink(empty(num_rows, HIDDEN), slots), slots, gated)


def gemms():
    from sglang.srt.scale_seq.kernels import gemm
    from sglang.srt.scale_seq.kernels.gemm_small_m import empty_partly_normed
    from sglang.srt.scale_seq.kernels.norm import norm_rows, rows_to_fp8
    from sglang.srt.scale_seq.kernels.operands import Matrix, Successor

    if not CARD.is_hopper:
        return
    norm_rows(empty(8, HIDDEN), empty(HIDDEN), 1e-6)
    rows_to_fp8(empty(8, MLP))
    residual, weight = empty(16, HIDDEN), empty(HIDDEN, HIDDEN)
    successor = Successor(weight, empty(HIDDEN), empty_partly_normed(residual, 1e-6))
    gemm.multiply(Matrix(residual), Matrix(weight), residual, "added", successor)
    gemm.multiply(successor.inputs, Matrix(weight), empty(16, HIDDEN // 2), "gated")

    def matrix(num_rows, features, is_fp8):
        if is_fp8:
            return Matrix(
                empty(num_rows, features, dtype=FP8), empty(num_rows, dtype=torch.float32)
            )
        return Matrix(empty(num_rows, features))

    seen, rows = set(), (8, 16, 32, 64, 128, 256, 512, 1024, 4096)
    kinds = itertools.product(("stored", "gated", "added"), (False, True), (HIDDEN // 2, HIDDEN))
    for (epilogue, is_fp8, features), width in itertools.product(kinds, (1024, HIDDEN, 2 * MLP)):
        for num_rows in rows:
            chosen = gemm.choose(num_rows, width, features, epilogue, is_fp8, NUM_SMS)
            key = (
                epilogue,
                is_fp8,
                (num_rows, features, width > HIDDEN) if num_rows <= 16 else repr(chosen),
            )
            if chosen is not gemm._cublas and key not in seen:
                seen.add(key)
                operands = matrix(num_rows, features, is_fp8), matrix(width, features, is_fp8)
                gemm.multiply(
                    *operands, empty(num_rows, width // (1 + (epilogue == "gated"))), epilogue
                )


def four_bit_weights():
    from sglang.srt.scale_seq.kernels import gemm, gemm_w4a16
    from sglang.srt.scale_seq.kernels.operands import Matrix

    def weight(group_size):
        words = empty(HIDDEN // 128, 256, 32, dtype=torch.int16)
        return Matrix(words, empty(HIDDEN // group_size, 256, 2))

    sizes = list(gemm._FOUR_BIT_TILES)
    cases = [*((most, 128, "added") for most in sizes), (sizes[-1], 32, "gated")]
    for num_rows, group_size, epilogue in cases:
        out = empty(num_rows, 128 if epilogue == "gated" else 256)
        gemm.multiply(Matrix(empty(num_rows, HIDDEN)), weight(group_size), out, epilogue)
    gemm_w4a16.dequantise(weight(128), torch.bfloat16)


LAUNCHES = attention, beside_fa3, four_bits, around_attention, adapters, gemms, four_bit_weights
with on_the_card():
    for launch in LAUNCHES:
        launch()
print(json.dumps({"shared_bytes": shared_bytes, "racing": sorted(racing)}))

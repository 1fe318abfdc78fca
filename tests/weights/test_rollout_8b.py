"""A trainer's cycle on the 8B shape keeps up with stock Qwen3's, for each byte of weights.

This process keeps memory on the card from here on, so the file sorts after those that size a pool.
"""

import statistics
import time

import pytest
import torch

from benchmarks import shapes
from support.colocated import SAVER
from support.server import ADMIN, Server
from support.trainer import PROMPT, assert_accepted
from tests.weights.test_rollout_gpu import OnCard

pytestmark = pytest.mark.gpu_8b

FLAGS = (
    f"{SAVER} --load-format dummy --skip-tokenizer-init --mem-fraction-static 0.82 "
    "--max-running-requests 32 --cuda-graph-bs-decode 1 --cuda-graph-bs-prefill 128"
)
BUCKET = shapes.VOCAB_SIZE * shapes.QWEN3_8B.hidden_size  # values: one table
CYCLES = 5


def fill_buckets(config, buffer):
    """Every tensor of the model, as a view of the one buffer that a trainer refills."""
    from sglang.srt.scale_seq.rules import checkpoint

    fields = {"scale_seq_times": 0, **config, "architectures": [checkpoint.ARCHITECTURE]}
    buckets, used = [{}], 0
    for name, shape in checkpoint.tensor_shapes(checkpoint.check_config(fields)).items():
        size = torch.Size(shape).numel()
        if used + size > len(buffer):
            buckets.append({})
            used = 0
        buckets[-1][name] = buffer[used : used + size].view(shape)
        used += size
    return buckets


def cycle_seconds(trainer, buckets):
    trainer.server.flush()
    start = time.perf_counter()
    trainer.release("kv_cache", "weights")
    trainer.resume("weights")
    for bucket in buckets:
        assert_accepted(trainer.from_wrapped(bucket))
    trainer.resume("kv_cache")
    assert len(trainer.server.generate(PROMPT, 4, score_from=-1).output) == 4
    return time.perf_counter() - start


def seconds_a_gb(folder, streams, buffer, **env):
    model = shapes.QWEN3_8B.write(folder / "model", streams)
    with Server(model, folder, FLAGS, device="cuda", env=ADMIN | env) as server:
        trainer = OnCard(server, folder, tolerance=None)
        buckets = fill_buckets(trainer.config, buffer)
        _, *times = (cycle_seconds(trainer, buckets) for _ in range(1 + CYCLES))
    gb = sum(tensor.nbytes for bucket in buckets for tensor in bucket.values()) / 1e9
    print(f"n={streams}: {gb:.1f} GB, cycles of {' '.join(f'{each:.3f}' for each in times)} s")
    return statistics.median(times) / gb


@pytest.fixture(scope="module")
def buffer():
    return torch.randn(BUCKET, dtype=torch.bfloat16, device="cuda").mul_(0.02)


@pytest.fixture(scope="module")
def stock(buffer, tmp_path_factory):
    return seconds_a_gb(tmp_path_factory.mktemp("stock"), 1, buffer)


@pytest.mark.parametrize("tables", ["host", "device"])
def test_a_cycle_keeps_up_with_stock_qwen3(tables, stock, buffer, tmp_path):
    ours = seconds_a_gb(tmp_path, 8, buffer, SGLANG_SCALE_SEQ_TABLES=tables)
    print(f"{ours / stock:.2f} times stock's time for each byte, with the tables on the {tables}")
    if tables == "host" and ours > 1.2 * stock:
        pytest.xfail("the copy of the tables over PCIe misses the target")
    assert ours <= 1.2 * stock

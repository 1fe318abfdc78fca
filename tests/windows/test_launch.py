"""How a window is read from a config, what the launch makes of it, and how memory is divided."""

import itertools
import json
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from transformers import Qwen3Config

from benchmarks.shapes import QWEN3_8B
from scale_seq.cli import main
from scale_seq.models import capacity
from scale_seq.models.checks import read_config
from scale_seq.models.rules import checkpoint, pool_split
from support.checkpoints import make_config, write_checkpoint
from support.commands import edit_config
from support.folders import ABSENT, changed, overriding
from support.launching import H100_MB, resolve
from support.windows import window

CHOICES = {
    "use_sliding_window": [ABSENT, False, True],
    "sliding_window": [ABSENT, None, 5],
    "max_window_layers": [ABSENT, -1, 0, 2, 3, 4],
    "layer_types": [ABSENT, None, ["full_attention"] * 3, window(1, 1, 0, 0)["layer_types"]],
}


def model_config(model, flags=""):
    from sglang.srt.configs.model_config import ModelConfig

    return ModelConfig.from_server_args(resolve(model, flags))


def test_every_spelling_means_what_it_does_to_transformers():
    for values in itertools.product(*CHOICES.values()):
        fields = changed({"num_hidden_layers": 3}, dict(zip(CHOICES, values, strict=True)))
        theirs = Qwen3Config(**fields)
        layers = tuple(i for i, kind in enumerate(theirs.layer_types) if kind != "full_attention")
        if layers and theirs.sliding_window is None:  # transformers fails in its first pass
            with pytest.raises(checkpoint.BadCheckpoint, match="there is no window"):
                checkpoint.check_config(make_config(2, **fields))
        else:
            expected = (theirs.sliding_window, layers) if layers else None
            assert checkpoint.check_config(make_config(2, **fields)).window == expected, fields


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({"layer_types": ["full_attention"] * 2}, window(9, max_window_layers=1), (9, (1,))),
        (window(9, 0, 1, max_window_layers=1), {"use_sliding_window": False}, None),
        (window(9, 1, 0), {"sliding_window": 12}, (12, (0,))),
    ],
)
def test_an_override_outranks_the_layer_types_that_transformers_wrote(stored, overrides, expected):
    fields = checkpoint.with_overrides(make_config(2, **stored), overrides)
    assert checkpoint.check_config(fields).window == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4, **window(42, 1, 0))


@pytest.mark.parametrize(
    ("flags", "reach"),
    [
        ("", 11),
        (overriding(sliding_window=41), 10),
        ("--context-length 11", None),
        ("--disable-hybrid-swa-memory", None),
    ],
)
def test_sglang_learns_of_the_window_in_tokens(model, flags, reach):
    config = model_config(model, flags)
    assert (config.sliding_window_size, config.is_hybrid_swa) == (reach, bool(reach))
    assert config.row_window.layers == (0,)


@pytest.mark.parametrize(
    "flags", ["--enable-hierarchical-cache", "--pp-size 2", "--disaggregation-mode decode"]
)
def test_a_feature_that_knows_one_pool_gets_one(model, flags):
    assert resolve(model, flags, gpu_mb=H100_MB).disable_hybrid_swa_memory


def test_the_pools_fill_the_memory_and_hold_any_request():
    rng = random.Random(0)
    for _ in range(500):
        page, ratio = rng.choice([1, 16]), rng.choice([0.01, 0.8, 1])
        sizes = rng.choice([0, 7, 35]), rng.choice([1, 29]), rng.choice([1, 512, 8192])
        split, budget = pool_split.PoolSplit(*sizes, page, 1024, ratio), rng.randrange(10**4, 10**7)
        full, windowed = split.fitting(budget)
        spare = budget - full * split.full_bytes - windowed * split.window_bytes
        assert 0 <= spare < page * (split.full_bytes + split.window_bytes)
        assert full % page == windowed % page == 0
        assert windowed >= min(split.least_tokens, full + page)


@pytest.mark.parametrize(
    ("first_layer", "flags"),
    [(0, ""), (9, ""), (9, "--swa-full-tokens-ratio 0.1 --tp-size 2 --kv-cache-dtype fp8_e4m3")],
)
def test_doctor_divides_memory_as_the_server_does(tmp_path, first_layer, flags):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.scale_seq.scheduler.windows import pools

    edit_config(QWEN3_8B.write(tmp_path, 8), **window(4096, max_window_layers=first_layer))
    options = ["--gpu-memory", str(H100_MB / 1024), "--json", *flags.split()]
    printed = CliRunner().invoke(main, ["doctor", str(tmp_path), *options]).stdout
    found = json.loads(printed)["capacity"]

    args = resolve(tmp_path, flags, gpu_mb=H100_MB)
    kv_dtype = torch.bfloat16 if args.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    builder = SimpleNamespace(
        model_config=ModelConfig.from_server_args(args), server_args=args, kv_cache_dtype=kv_dtype
    )
    given = capacity.Flags(kv_cache_dtype=args.kv_cache_dtype, tp_size=args.tp_size)
    plain_tokens = capacity.Estimate(
        read_config(tmp_path), capacity.Host(H100_MB / 1024), given
    ).pool_tokens
    ratio = args.swa_full_tokens_ratio or 0.8  # 1.0.1 fills it in later
    schedule = SimpleNamespace(
        page_size=args.page_size,
        chunked_prefill_size=args.chunked_prefill_size,
        swa_full_tokens_ratio=ratio,
    )
    with mock.patch.object(pools, "get_schedule", return_value=schedule):
        sizes = pools.size_pools(None, builder).calculate_pool_sizes(
            plain_tokens * found["kv_bytes_per_token"], args.page_size
        )
    assert found["pool_tokens"] == sizes.max_total_num_tokens > plain_tokens
    assert found["window_pool_tokens"] == sizes.swa_max_total_num_tokens
    assert found["kv_bytes_per_token_past_window"] * 36 == found["kv_bytes_per_token"] * first_layer

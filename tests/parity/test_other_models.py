"""With the stack applied, a plain Qwen3 and a Llama are served as with only the import patch."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from support import stock
from support.launching import H100_MB, parser, resolve
from support.loading import load, single_rank
from support.stock import PLAIN_MODELS, Pair


@pytest.fixture(params=PLAIN_MODELS)
def plain(request, tmp_path):
    return stock.write_plain_model(tmp_path / request.param, request.param)


def test_the_derived_tree_is_the_release(tmp_path):
    """Deriving it checks each restored file against the release's own hash."""
    files = stock.stock_files()
    package = stock.write_tree(tmp_path, files) / "sglang"
    restored = [path for path, content in files.items() if content is not None]
    assert "srt/managers/scheduler.py" in restored
    assert not any("scale_seq" in (package / path).read_text() for path in restored)
    assert not (package / "srt/models/qwen3_scale_seq.py").exists()
    assert (package / "srt/models/qwen3.py").is_file()


@pytest.mark.parametrize("gpu_mb", [None, H100_MB])
@pytest.mark.parametrize("flags", ["", "--chunked-prefill-size -1 --attention-backend triton"])
def test_our_launch_steps_change_no_setting(plain, gpu_mb, flags):
    def settings():
        args = resolve(plain, f"--random-seed 1 {flags}", gpu_mb=gpu_mb)
        return {action.dest: getattr(args, action.dest, None) for action in parser()._actions}

    with mock.patch.multiple(
        "sglang.srt.scale_seq.launch.steps",
        prepare=mock.DEFAULT,
        confirm=mock.DEFAULT,
        activation_rows=lambda _, num_tokens: num_tokens,
    ) as steps:
        without = settings()
    assert steps["prepare"].called and without["mem_fraction_static"] is not None
    assert settings() == without


def test_a_plain_model_loads_as_sglang_s_own_class(plain, tmp_path):
    with single_rank(plain, tmp_path):
        model, config = load(plain)
    assert type(model).__module__ == f"sglang.srt.models.{plain.name}"
    assert (config.rows_per_token, config.dtype) == (1, torch.bfloat16)  # ours would be float32
    table = load_file(plain / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(model.model.embed_tokens.weight[: len(table)], table)


@pytest.fixture(scope="module", params=PLAIN_MODELS)
def pair(request, tmp_path_factory):
    flags = "--dtype float32 --attention-backend torch_native"
    pair = Pair(request.param, tmp_path_factory.mktemp(request.param), flags, "cpu")
    try:
        yield pair.wait()
    finally:
        pair.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [Pair.assert_same_settings, Pair.assert_same_pool, Pair.assert_same_bits]
)
def test_a_plain_model_is_untouched(pair, check):
    check(pair)

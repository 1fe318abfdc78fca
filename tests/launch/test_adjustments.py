"""A setting that changes only speed becomes the nearest that we have, with a line in the log."""

import pytest

from support import drafts
from support.checkpoints import write_checkpoint
from support.launching import H100_MB, resolve
from support.release import release
from support.windows import window

FLASHINFER = "--attention-backend flashinfer"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4, num_hidden_layers=4)


@pytest.mark.short
@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ("--enable-torch-compile", {"enable_torch_compile": False}),
        ("--page-size 48", {"page_size": 32}),
        ("--chunked-prefill-size 100", {"chunked_prefill_size": 96}),
        ("--attention-backend trtllm_mha", {"attention_backend": "fa3"}),
        (f"{FLASHINFER} --kv-cache-dtype fp8_e4m3", {"attention_backend": "fa3"}),
        (f"{FLASHINFER} --enable-deterministic-inference", {"attention_backend": "fa3"}),
        (f"{FLASHINFER} --speculative-algorithm NGRAM", {"attention_backend": "fa3"}),
        (
            "--prefill-attention-backend triton --decode-attention-backend fa3",
            {"attention_backend": "triton", "decode_attention_backend": "triton"},
        ),
        (
            "--enable-hierarchical-cache --hicache-io-backend direct",
            {"hicache_io_backend": "kernel", "enable_hierarchical_cache": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_nearest_setting(model, caplog, flags, result):
    args = resolve(model, flags, gpu_mb=H100_MB)
    assert {name: getattr(args, name) for name in result} == result
    assert caplog.text.count("Hidden Decoding:") == 1


def test_dp_attention_becomes_replicas_on_the_same_cards(model):
    flags = "--dp-size 2 --enable-dp-attention" if release() < "1" else "--attn-dp-size 2"
    args = resolve(model, f"--tp-size 4 {flags}", gpu_mb=H100_MB)
    assert (args.tp_size, args.dp_size) == (2, 2)
    assert not getattr(args, "enable_dp_attention", 0) and getattr(args, "attn_dp_size", 1) == 1


def test_a_window_takes_another_backend(tmp_path):
    model = write_checkpoint(tmp_path, 4, **window(42, 1, 0))
    assert resolve(model, FLASHINFER, gpu_mb=H100_MB).attention_backend == "fa3"


@pytest.mark.short
@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3"])
def test_sglangs_documented_tree_becomes_a_chain(model, tmp_path, caplog, algorithm):
    flags = drafts.prepare("EAGLE3", tmp_path).replace("EAGLE3", algorithm, 1)
    flags += (
        " --speculative-num-steps 5 --speculative-eagle-topk 8 --speculative-num-draft-tokens 32"
    )
    args = resolve(model, f"{flags} --mem-fraction 0.6", gpu_mb=H100_MB)
    assert (args.speculative_algorithm, args.speculative_eagle_topk) == ("EAGLE3", 1)
    assert args.speculative_num_draft_tokens == 6
    assert "--speculative-eagle-topk 8 is not available here; using 1." in caplog.text


def test_what_the_server_has_is_not_mentioned(model, caplog):
    flags = "--speculative-algorithm NGRAM --enable-mixed-chunk --page-size 16 --dp-size 2"
    assert resolve(model, f"{flags} --quantization fp8", gpu_mb=H100_MB).enable_mixed_chunk
    assert "Hidden Decoding" not in caplog.text

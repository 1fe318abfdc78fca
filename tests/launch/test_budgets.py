"""The flags stay in tokens, and what they cost is counted in rows."""

import functools

import pytest

from support.checkpoints import write_checkpoint
from support.launching import H100_MB, published_flags, resolve

H100_ROWS = 8192  # the chunk that sglang gives a plain model on this card


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def model(streams):
        folder = tmp_path_factory.mktemp("model")
        return write_checkpoint(folder, streams, max_position_embeddings=131072)

    return lambda streams, flags="", gpu_mb=H100_MB: resolve(model(streams), flags, gpu_mb=gpu_mb)


@pytest.mark.parametrize(
    ("streams", "page", "chunk"),
    [
        (1, 128, 8192),
        (2, 64, 4096),
        (3, 16, 2720),
        (4, 32, 2048),
        (5, 16, 1632),
        (6, 16, 1360),
        (7, 16, 1168),
        (8, 16, 1024),
        (64, 2, 128),
    ],
)
def test_defaults_follow_rows(launch, streams, page, chunk):
    args = launch(streams)
    assert (args.page_size, args.chunked_prefill_size) == (page, chunk)
    assert args.attention_backend == "fa3"
    assert args.max_prefill_tokens * streams <= 2 * H100_ROWS
    assert args.max_running_requests * streams <= H100_ROWS
    graphs = args.cuda_graph_config
    assert max(graphs.decode.bs) * streams <= 2048
    assert 2048 <= max(graphs.prefill.bs) * streams < 2048 + streams


@pytest.mark.parametrize(
    ("streams", "flags", "first_sizes"),
    [
        (8, "", [1, 2, 4, 8, 16, 32, 40, 48]),
        (4, "", [1, 2, 4, 8, 16, 32, 64, 72]),
        (64, "", [1, 2, 4, 8, 16, 24, 32]),
        (8, "--disable-cuda-graph-padding", [1, 2, 3, 4, 5, 6, 7, 8]),
        (8, "--cuda-graph-max-bs-decode 24", [1, 2, 4, 8, 12, 16, 24]),
    ],
)
def test_small_decode_graphs_double(launch, streams, flags, first_sizes):
    assert launch(streams, flags).cuda_graph_config.decode.bs[:8] == first_sizes


@pytest.mark.parametrize(("gigabytes", "chunk"), [(24, 256), (48, 512), (141, 1024), (180, 2048)])
def test_the_chunk_follows_the_card(launch, gigabytes, chunk):
    assert launch(8, gpu_mb=gigabytes * 1024).chunked_prefill_size == chunk


def test_the_cpu_has_no_pages_by_default(launch):
    args = launch(8, gpu_mb=None)
    assert (args.page_size, args.attention_backend) == (1, "torch_native")


@pytest.mark.parametrize(
    ("flag", "asked"),
    [
        ("--chunked-prefill-size", -1),
        ("--chunked-prefill-size", 8192),
        ("--max-running-requests", 4096),
    ],
)
def test_a_forward_pass_is_bounded_and_the_log_says_so(launch, caplog, flag, asked):
    args = launch(8, f"{flag} {asked}")
    assert getattr(args, flag[2:].replace("-", "_")) == 2048
    assert f"using {flag} 2048 instead of {asked}" in caplog.text


def test_sizes_within_the_bound_are_kept(launch, caplog):
    sizes = "--chunked-prefill-size 1536 --max-running-requests 7 --max-prefill-tokens 1600"
    args = launch(
        8, f"{sizes} --page-size 64 --cuda-graph-bs-decode 1 3 --cuda-graph-bs-prefill 64"
    )
    assert (args.chunked_prefill_size, args.max_running_requests) == (1536, 7)
    assert (args.max_prefill_tokens, args.page_size) == (1600, 64)
    assert (args.cuda_graph_config.decode.bs, args.cuda_graph_config.prefill.bs) == ([1, 3], [64])
    assert "instead of" not in caplog.text


def test_the_reserve_counts_rows(launch):
    """sglang keeps 1.5 MB for each. The card is small enough to have no floor on the reserve."""
    card_mb, graphs = 48 * 1024, "--cuda-graph-bs-decode 1 --cuda-graph-bs-prefill 16"
    one, eight = (launch(n, f"--chunked-prefill-size 1024 {graphs}", card_mb) for n in (1, 8))
    more_mb = (one.mem_fraction_static - eight.mem_fraction_static) * card_mb
    assert more_mb == pytest.approx((8 * 1024 - 2048) * 1.5, abs=0.001 * card_mb)


@pytest.mark.parametrize("streams", [2, 4, 8])
def test_the_published_flags_pass(launch, streams):
    args = launch(streams, published_flags())
    assert args.chunked_prefill_size * streams == 2 * H100_ROWS
    assert (args.attention_backend, args.mem_fraction_static) == ("fa3", 0.82)
    assert (args.max_running_requests, args.context_length) == (32, 131072)
    assert args.cuda_graph_config.decode.bs == [1, 2, 4, 8, 16, 32, 64, 128]

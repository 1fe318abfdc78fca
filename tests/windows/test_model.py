"""The transformers model and `expand` with a sliding window, which counts rows."""

import pytest
import torch
from transformers import DynamicCache

from scale_seq.models import checks
from support.checkpoints import write_checkpoint
from support.commands import load, pad, prompts, read_config, scale_seq, write_qwen3
from support.parity import FLOAT32, assert_close, assert_matches
from support.reference import Reference
from support.server import Server
from support.windows import OneRowMore, window

# The cache takes these for tokens, and the sequences are longer than that too.
WINDOWS = {"first layer": window(7, 1, 0), "every layer": window(11, max_window_layers=0)}
GENERATE = {"max_new_tokens": 9, "eos_token_id": None, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=WINDOWS)
def folder(tmp_path_factory, request):
    fields = WINDOWS[request.param]
    return write_checkpoint(tmp_path_factory.mktemp("model"), 3, pad_token_id=0, **fields)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_logits_are_the_references(folder, implementation):
    [ids] = prompts(21)
    logits = load(folder, attn_implementation=implementation)(torch.tensor([ids])).logits[0]
    assert_close(logits.log_softmax(-1), Reference(folder).distributions(ids))
    with pytest.raises(AssertionError):
        assert_close(logits.log_softmax(-1), OneRowMore(folder).distributions(ids))


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"use_cache": False},
        lambda: {"cache_implementation": "static"},
        lambda: {"prefill_chunk_size": 4},
        lambda: {"past_key_values": DynamicCache()},
    ],
    ids=["usual", "no cache", "static", "chunks", "a cache that keeps everything"],
)
@pytest.mark.parametrize("lengths", [(3, 17), (2,)], ids=str)
def test_generate(folder, options, lengths):
    batch, reference = prompts(*lengths), Reference(folder)
    inputs = pad(batch, "left")
    output = load(folder).generate(**inputs, **GENERATE, output_logits=True, **options())
    steps = torch.stack(output.logits, dim=1).log_softmax(-1)
    for ids, own_steps, new_ids in zip(batch, steps, output.sequences[:, -9:], strict=True):
        assert_close(own_steps, reference.distributions(ids + new_ids.tolist())[-10:-1])


def test_an_expanded_window_spans_the_same_tokens(tmp_path):
    write_qwen3(tmp_path / "n1", **window(7, max_window_layers=1))
    for old, new, rows in [(1, 2, 14), (2, 3, 21), (3, 8, 56)]:
        scale_seq("expand", tmp_path / f"n{old}", tmp_path / f"n{new}", "--streams", new)
        assert checks.read_config(tmp_path / f"n{new}").window == (rows, (1,))


def test_expand_leaves_an_unused_window_as_it_is(tmp_path):
    write_qwen3(tmp_path / "n1", sliding_window=7, use_sliding_window=False)
    scale_seq("expand", tmp_path / "n1", tmp_path / "n2", "--streams", 2)
    assert read_config(tmp_path / "n2")["sliding_window"] == 7


def test_layer_types_without_a_sliding_layer_mean_no_window(tmp_path):
    fields = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
    source = write_qwen3(tmp_path / "qwen3", layer_types=["full_attention"] * 2, **fields)
    scale_seq("expand", source, tmp_path / "n2", "--streams", 2)
    scale_seq("expand", write_qwen3(tmp_path / "plain"), tmp_path / "plain-n2", "--streams", 2)
    [ids], reference = prompts(30), Reference(tmp_path / "plain-n2")
    with torch.no_grad():
        found = load(tmp_path / "n2")(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert_close(found, reference.distributions(ids))
    with Server(tmp_path / "n2", tmp_path) as server:
        assert_matches(reference, [server.generate(ids, 4)], FLOAT32)
        scale_seq("verify", tmp_path / "n2", "--url", server.url)

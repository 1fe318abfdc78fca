"""`scale-seq verify` against real servers."""

import json
import shutil

import pytest
import torch

from scale_seq.serving.local import free_port
from support.checkpoints import table_name, write_checkpoint, write_files, write_tokenizer
from support.commands import YARN, edit_config, load, read_config, read_tensors, scale_seq
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import Server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What a researcher serves: expanded, changed by training, and saved by transformers."""
    work = tmp_path_factory.mktemp("models")
    write_checkpoint(work / "n2", 2, tie_word_embeddings=True)
    scale_seq("expand", work / "n2", work / "n4", "--streams", 4)
    model = load(work / "n4")
    torch.manual_seed(0)
    for table in model.model.scale_seq_embed_tokens_list:
        table.weight.data += 0.02 * torch.randn_like(table.weight)
    model.save_pretrained(work / "tuned", max_shard_size="1MB")
    write_tokenizer(work / "tuned")
    return work / "tuned"


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with Server(folder, tmp_path_factory.mktemp("server"), "--page-size 16") as running:
        yield running


def verify(model, server, *flags, code=0):
    return json.loads(
        scale_seq("verify", model, "--url", server.url, "--json", *flags, code=code).stdout
    )


def test_the_server_loads_what_transformers_saved(server, folder):
    assert_matches(Reference(folder), [server.generate(list(range(40)), 4)], FLOAT32)


def test_a_match_covers_every_phase_and_keeps_the_cache(server, folder):
    theirs = list(range(100, 148))
    server.generate(theirs, 1)
    for _ in range(2):  # The second run finds the first one's tokens in the cache.
        report = verify(folder, server)
        assert (report["verdict"], report["dtype"], report["notes"]) == ("match", "float32", [])
        assert report["worst_gap"] < FLOAT32.largest
        assert list(report["phases"]) == ["prefill", "decode", "reused_prefix"]
        assert all(phase["scores"] >= 96 for phase in report["phases"].values())
        assert report["reused_tokens"] == 112
    assert server.generate([*theirs, 1], 1, score_from=48).meta["cached_tokens"] == 48
    server.assert_idle()


def test_it_needs_no_tokenizer_and_takes_the_url_that_clients_use(server, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "*.py"))
    url = f"{server.url.removeprefix('http://')}/v1/"
    text = scale_seq("verify", tmp_path / "bare", "--url", url, "--tokens", 8).stdout
    assert text.splitlines()[-1].startswith("MATCH: the worst gap is")
    assert "with 16 tokens reused" in text


def swap_tables(_config, tensors):
    first, second = table_name(1), table_name(2)
    tensors[first], tensors[second] = tensors[second], tensors[first]


def drop_a_table(config, tensors):
    config["scale_seq_times"] -= 1
    del tensors[table_name(3)]


FAULTS = {
    "one weight by 1%": lambda _, tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.01),
    "swapped tables": swap_tables,
    "another n": drop_a_table,
    "unscaled RoPE": lambda config, _: config.update(scale_seq_position_scale=1),
    "another base": lambda config, _: config["rope_parameters"].update(rope_theta=11.0),
    "YaRN": lambda config, _: config["rope_parameters"].update(YARN),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_another_model_is_a_mismatch(server, folder, tmp_path, fault):
    config, tensors = read_config(folder), read_tensors(folder)
    FAULTS[fault](config, tensors)
    report = verify(write_files(tmp_path, config, tensors), server, code=1)
    assert report["verdict"] == "mismatch" and report["message"].startswith("MISMATCH")


def test_a_smaller_vocabulary_is_a_mismatch(server, tmp_path):
    report = verify(write_checkpoint(tmp_path, 4, vocab_size=200), server, code=1)
    assert "beyond the checkpoint's last" in report["message"]


def test_what_stops_it_exits_2(server, folder, tmp_path):
    nobody = scale_seq("verify", folder, "--url", f"127.0.0.1:{free_port()}", code=2)
    assert "Could not reach" in nobody.stderr
    assert "answered 404" in scale_seq("verify", folder, "--url", f"{server.url}/x", code=2).stderr
    report = verify(tmp_path / "typo", server, code=2)
    assert report["verdict"] == "error" and "There is no folder" in report["message"]
    edit_config(write_checkpoint(tmp_path, 4), scale_seq_times=4)
    assert table_name(4) in verify(tmp_path, server, code=2)["message"]


@pytest.mark.slow
def test_a_small_server_with_a_key_its_own_sampling_and_no_prefix_cache(folder, tmp_path):
    flags = "--max-total-tokens 40 --disable-radix-cache --api-key secret --trust-remote-code"
    flags += ' --preferred-sampling-params {"repetition_penalty":1.5,"min_new_tokens":30}'
    server = Server(folder, tmp_path, flags)
    server.headers = {"Authorization": "Bearer secret"}
    with server:
        assert "--api-key" in verify(folder, server, code=2)["message"]
        reuse, room = verify(folder, server, "--api-key", "secret")["notes"]
        assert "prefix cache is off" in reuse and "room for only 33 tokens" in room

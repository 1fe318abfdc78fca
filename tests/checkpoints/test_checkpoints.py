"""However a checkpoint was saved, it gives the same model, or stops the start and says why."""

import codecs
import hashlib
import json
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from support import scenarios, stock
from support.checkpoints import make_config, make_tensors, table_name
from support.folders import (
    ABSENT,
    CONFIG,
    HEAD,
    LINEAR,
    TENSORS,
    YARN,
    assert_loads_as,
    assert_stops,
    doctor,
    save,
)
from support.loading import load, single_rank
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import ADMIN, START_SECONDS, Server, unused_models

INDEX = "model.safetensors.index.json"
PLAIN_QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
PUBLISHED = {
    "auto_map": {"AutoConfig": "configuration_qwen3_scale_seq.Qwen3ScaleSeqConfig"},
    "dtype": ABSENT,
    "torch_dtype": "bfloat16",
    "rope_parameters": ABSENT,
    "rope_theta": 10.0,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "max_window_layers": 2,
}
REMOTE_CONFIG = """
from transformers import Qwen3Config


class Qwen3ScaleSeqConfig(Qwen3Config):
    model_type = "qwen3_scale_seq"

    def __init__(self, scale_seq_times=0, **kwargs):
        super().__init__(**kwargs)
        self.scale_seq_times = scale_seq_times
"""


def save_as_hub_cache(cache):
    """The published kind of checkpoint, as `hf download` leaves it."""
    repository, commit = cache / "models--example--hidden-decoding", "0123456789" * 4
    snapshot = save(repository / "snapshots" / commit, PUBLISHED, shards=3)
    (snapshot / "configuration_qwen3_scale_seq.py").write_text(REMOTE_CONFIG)
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir()
    (repository / "refs/main").write_text(commit)
    for file in list(snapshot.iterdir()):
        blob = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(repository / "blobs" / blob)
        file.symlink_to(f"../../blobs/{blob}")
    return snapshot


@pytest.fixture(scope="module", autouse=True)
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    with single_rank(save(folder / "model"), folder):
        yield folder / "model"


# The same model


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_shards_and_dtypes(tmp_path, usual, shards, dtype, key):
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in TENSORS.items()}
    assert_loads_as(save(tmp_path, {"dtype": ABSENT} | {key: dtype}, tensors, shards), usual)


@pytest.mark.parametrize("saved", [True, False])
def test_a_tied_head(tmp_path, usual, saved):
    table = TENSORS[table_name(0)].clone()
    folder = save(tmp_path, {"tie_word_embeddings": True}, {HEAD: table if saved else ABSENT})
    assert_loads_as(folder, usual, tensors=TENSORS | {HEAD: table})


@pytest.mark.parametrize(
    "name", ["my-Embedding-run", "run 2 (é)", "step=5,lr=1e-4", "run[1]", "qwen3-AWQ-fp8.gguf"]
)
def test_folder_names(tmp_path, usual, name):
    assert_loads_as(save(tmp_path / name, shards=2), usual)


def test_what_else_lies_in_the_folder(tmp_path, usual):
    """An older single file that the index does not name, a trainer's files, RoPE's frequencies."""
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(64)}
    folder = save(tmp_path, tensors=derived, shards=2)
    save_file(make_tensors(CONFIG, seed=1), folder / "consolidated.safetensors")
    torch.save({"step": 5}, folder / "training_args.bin")
    assert_loads_as(folder, usual)


@pytest.mark.parametrize("flags", ["", "--trust-remote-code"])
def test_a_hub_cache_with_the_published_config(tmp_path, monkeypatch, usual, flags):
    code = str(tmp_path / "code")  # where transformers copies the remote code
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", code)
    monkeypatch.syspath_prepend(code)
    assert_loads_as(save_as_hub_cache(tmp_path), usual, flags)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    "name",
    ["._model.safetensors", "adapter_model.safetensors", "model.old.safetensors", "a.safetensors"],
)
@pytest.mark.parametrize("content", ["junk", "other weights"])
def test_a_stray_file_is_no_part_of_the_weights(tmp_path, usual, shards, name, content):
    stray = save(tmp_path, shards=shards) / name
    save_file(make_tensors(CONFIG, seed=1), stray)
    if content == "junk":
        stray.write_bytes(b"\0\5\26\7 Mac OS X")
    assert_loads_as(tmp_path, usual)


def test_shards_without_an_index_beside_an_optimizer(tmp_path, usual):
    (save(tmp_path, shards=2) / INDEX).unlink()
    save_file({"state.0.exp_avg": torch.zeros(2)}, tmp_path / "optimizer.safetensors")
    assert_loads_as(tmp_path, usual)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_on_windows(tmp_path, usual, encoding):
    (save(tmp_path, shards=2) / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    for file in (tmp_path / name for name in ("config.json", "generation_config.json", INDEX)):
        file.write_bytes(file.read_text().encode(encoding))
    assert_loads_as(tmp_path, usual)
    assert load(tmp_path)[1].hf_eos_token_id >= {7, 9}


def test_crlf(tmp_path, usual):
    for file in save(tmp_path, shards=2).glob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert_loads_as(tmp_path, usual)


def test_the_comparison_notices_another_model(tmp_path, usual):
    swapped = {table_name(1): TENSORS[table_name(2)], table_name(2): TENSORS[table_name(1)]}
    linear = {"rope_parameters": CONFIG["rope_parameters"] | LINEAR}
    for folder in (save(tmp_path / "swapped", tensors=swapped), save(tmp_path / "linear", linear)):
        with pytest.raises(AssertionError):
            assert_loads_as(folder, usual)


# Stops


@pytest.mark.parametrize(
    ("name", "tensor", "word"),
    [
        (table_name(0), ABSENT, "lacks"),
        (table_name(2), ABSENT, "lacks"),
        (HEAD, ABSENT, "lacks"),
        ("model.layers.1.self_attn.k_norm.weight", ABSENT, "lacks"),
        (table_name(3), TENSORS[table_name(1)].clone(), "no place"),
        ("model.layers.2.input_layernorm.weight", torch.ones(128), "no place"),
        (table_name(1), TENSORS[table_name(1)][:-1].clone(), "[300, 128]"),
        (table_name(1), TENSORS[table_name(1)].T.contiguous(), "[128, 301]"),
        (table_name(1), TENSORS[table_name(1)].to(torch.int8), "I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(tmp_path, name, tensor, word):
    assert_stops(save(tmp_path, tensors={name: tensor}, shards=2), name, word)


def test_a_tied_head_that_differs_from_its_table(tmp_path):
    folder = save(tmp_path, {"tie_word_embeddings": True})
    assert_stops(folder, HEAD, "tie_word_embeddings")


@pytest.mark.parametrize(
    "times", [ABSENT, None, -1, 1.5, "2", True, [2], 64, 10**12, float("nan")], ids=repr
)
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_scale_seq"])
def test_a_bad_scale_seq_times(tmp_path, model_type, times):
    folder = save(tmp_path, {"scale_seq_times": times, "model_type": model_type})
    assert_stops(folder, "scale_seq_times is", "a whole number from 0 to 63")


@pytest.mark.parametrize(("times", "stream"), [(0, 1), (1, 2), (3, 3)])
def test_a_scale_seq_times_that_miscounts_the_tables(tmp_path, times, stream):
    assert_stops(save(tmp_path, {"scale_seq_times": times}), table_name(stream), "config.json")


@pytest.mark.parametrize("kept", [0, 4, 200, -1])
def test_a_cut_off_shard(tmp_path, kept):
    file = save(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert_stops(tmp_path, file.name, "cut off")


def test_one_file_saved_over_an_older_runs_shards(tmp_path, usual):
    save(tmp_path, tensors={HEAD: TENSORS[HEAD] * 2}, shards=2)
    assert_stops(save(tmp_path), "model.safetensors, which", INDEX)
    for shard in tmp_path.glob("model-*"):  # as transformers leaves it
        shard.unlink()
    assert_loads_as(tmp_path, usual)


def test_a_missing_shard(tmp_path):
    (save(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    assert_stops(tmp_path, "model-00002-of-00002.safetensors")


def test_bytes_after_the_end_of_a_shard(tmp_path):
    file = save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes() + bytes(8))
    assert_stops(tmp_path, file.name, "damaged")


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"a": None}}], ids=str)
def test_an_index_that_lists_no_files(tmp_path, index):
    (save(tmp_path, shards=2) / INDEX).write_text(json.dumps(index))
    assert_stops(tmp_path, INDEX)


def test_pickled_weights(tmp_path):
    (save(tmp_path) / "model.safetensors").unlink()
    torch.save(TENSORS, tmp_path / "pytorch_model.bin")
    assert_stops(tmp_path, "save them as safetensors")


def test_a_config_alone_gets_no_launch_command(tmp_path):
    (save(tmp_path) / "model.safetensors").unlink()
    assert doctor(tmp_path).launch_command is None
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        load(tmp_path)


def test_no_tokenizer(tmp_path, usual):
    for file in save(tmp_path).glob("tokenizer*"):
        file.unlink()
    assert_stops(tmp_path, "has no tokenizer")
    for flags in ("--skip-tokenizer-init", f"--tokenizer-path {usual}"):
        assert load(tmp_path, flags)[1].rows_per_token == 3


@pytest.mark.parametrize("name", ["config.json", INDEX, "generation_config.json"])
def test_a_cut_off_json_file(tmp_path, name):
    (save(tmp_path, shards=2) / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    assert_stops(tmp_path, name, "cut off")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (lambda data: codecs.BOM_UTF8 + data, "byte-order mark"),
        (lambda data: data.decode().encode("utf-16"), "UTF-16"),  # as Windows PowerShell writes
        (lambda data: data[:-9], "cut off"),
    ],
    ids=["mark", "utf-16", "cut-off"],
)
def test_a_tokenizer_that_transformers_cannot_read(tmp_path, name, spoil, word):
    file = save(tmp_path, shards=2) / name
    file.write_bytes(spoil(file.read_bytes()))
    assert_stops(tmp_path, name, word)


@pytest.mark.parametrize(
    "config",
    [
        PLAIN_QWEN3 | {"scale_seq_times": ABSENT},
        PLAIN_QWEN3 | {"scale_seq_times": 0},
        PLAIN_QWEN3,
        {"architectures": ["Qwen3ForCausalLM"]},
    ],
    ids=str,
)
def test_extra_tables_are_never_served_as_plain_qwen3(tmp_path, config):
    assert_stops(save(tmp_path, config), "Qwen3ScaleSeqForCausalLM")


def test_extra_tables_in_a_pickled_plain_qwen3(tmp_path):
    (save(tmp_path, PLAIN_QWEN3 | {"scale_seq_times": ABSENT}) / "model.safetensors").unlink()
    torch.save(TENSORS, tmp_path / "pytorch_model.bin")
    assert_stops(tmp_path, "Qwen3ScaleSeqForCausalLM")


def test_no_other_implementation_gets_an_attention_backend():
    from sglang.srt.scale_seq.attention.choice import create_backend

    config = SimpleNamespace(hf_config=SimpleNamespace(**make_config(2)))
    runner = SimpleNamespace(model=torch.nn.Identity(), model_config=config)
    with pytest.raises(RuntimeError, match="cannot serve a Hidden Decoding model"):
        create_backend(None, runner, "torch_native")


# Real starts


def log_of_failed_start(model, folder, flags="", env=None):
    server = Server(model, folder, flags, env=env)
    try:
        assert server.process.wait(START_SECONDS) != 0
    finally:
        server.stop()
    return server.log


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--trust-remote-code"])
def test_a_hub_name_is_served_from_the_cache(tmp_path, usual, flags):
    save_as_hub_cache(tmp_path / "hub")
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    with Server("example/hidden-decoding", tmp_path, flags, env=env) as server:
        assert_matches(Reference(usual), scenarios.alone(server, random.Random(0)), FLOAT32)


def test_an_override_holds_for_a_real_server_and_its_updates(tmp_path):
    """The folder is as a user leaves it: edited on Windows, with an old file beside the weights."""
    yarn, other = {"rope_parameters": CONFIG["rope_parameters"] | YARN}, make_tensors(CONFIG, 1)
    model = save(tmp_path / "model")
    (model / "config.json").write_bytes((model / "config.json").read_text().encode("utf-16"))
    save_file(other, model / "model.old.safetensors")
    override = json.dumps({"rope_scaling": YARN}, separators=(",", ":"))
    with Server(model, tmp_path, f"--json-model-override-args {override}", env=ADMIN) as server:

        def update(folder):
            return server.post("/update_weights_from_disk", {"model_path": str(folder)}).json()

        def assert_serves(expected):
            assert_matches(Reference(expected), scenarios.alone(server, random.Random(0)), FLOAT32)

        refusal = update(save(tmp_path / "theta", {"rope_parameters": {"rope_theta": 20.0}}, other))
        assert not refusal["success"] and "rope_parameters is" in refusal["message"]
        assert_serves(save(tmp_path / "first", yarn))
        assert update(save(tmp_path / "new", tensors=other))["success"]
        assert_serves(save(tmp_path / "second", yarn, other))


def test_a_server_does_not_start_without_a_table(tmp_path):
    model = save(tmp_path / "model", tensors={table_name(2): ABSENT})
    assert f"the checkpoint lacks {table_name(2)}" in log_of_failed_start(model, tmp_path)


@pytest.mark.slow
def test_a_model_file_that_fails_to_import_never_falls_back_to_transformers(tmp_path):
    """The checkpoint offers Transformers all that it needs to serve the first stream alone."""
    model = save(
        tmp_path / "model",
        {"scale_seq_times": 0, "model_type": "qwen3", "auto_map": {"AutoModel": "body.Body"}},
        {table_name(1): ABSENT, table_name(2): ABSENT},
    )
    (model / "body.py").write_text(
        "from transformers import Qwen3Model\n\nclass Body(Qwen3Model):\n    pass\n"
    )
    broken = {"srt/models/qwen3_scale_seq.py": b"raise ImportError('a name has moved')\n"}
    path = stock.python_path(stock.write_tree(tmp_path / "tree", broken))
    env = {"PYTHONPATH": path, "HF_HOME": str(tmp_path / "hf")}
    env["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models().replace(",transformers,", ",")
    log = log_of_failed_start(model, tmp_path, "--trust-remote-code", env)
    assert "sglang.srt.models.qwen3_scale_seq: a name has moved" in log

"""However a checkpoint was saved, it gives the same model, or stops the start and says why."""

import codecs
import hashlib
import json
import random
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from scale_seq.errors import ToolError
from scale_seq.models.model_config import read_model_config
from scale_seq.models.tensors import check_tensors
from support import scenarios, stock
from support.checkpoints import make_config, make_tensors, table_name, write_files
from support.loading import load, single_rank
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import START_SECONDS, Server, unused_models

STREAMS = 3
CONFIG = make_config(STREAMS)
# Exact in float16 as well as in bfloat16.
TENSORS = {name: tensor.half().bfloat16() for name, tensor in make_tensors(CONFIG).items()}
HEAD = "lm_head.weight"
ABSENT = mock.sentinel.ABSENT  # its repr, which is in test ids, is the same in every worker

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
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


def changed(entries, changes):
    return {name: value for name, value in (entries | changes).items() if value is not ABSENT}


def save(folder, config=None, tensors=None, shards=1):
    """The usual checkpoint, with these entries changed."""
    return write_files(
        folder, changed(CONFIG, config or {}), changed(TENSORS, tensors or {}), shards
    )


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


def overriding(**entries):
    return f"--json-model-override-args {shlex.quote(json.dumps(entries))}"


@pytest.fixture(scope="module", autouse=True)
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    with single_rank(save(folder / "model"), folder):
        yield folder / "model"


def passes_doctor(folder):
    try:
        return check_tensors(folder, read_model_config(folder)) > 0
    except ToolError:
        return False


def assert_loads_as(folder, expected_folder, flags="", tensors=TENSORS):
    """Every weight is right, and the rows turn as in the reference for `expected_folder`."""
    assert passes_doctor(folder)
    model, config = load(folder, flags)
    assert (config.rows_per_token, config.dtype) == (STREAMS, torch.float32)
    for name, tensor in tensors.items():
        found = model.get_weights_by_name(name, truncate_size=len(tensor), tp_size=1)
        assert torch.equal(torch.tensor(found), tensor.float()), name
    tokens = torch.tensor([0, 1, 700, 2047])
    rows = (tokens[:, None] * STREAMS + torch.arange(STREAMS)).view(1, -1)
    cos, sin = Reference(expected_folder).model.model.rotary_emb(torch.zeros(1), rows)
    expected = torch.stack([cos[0], sin[0]], dim=-1)[:, : CONFIG["head_dim"] // 2]
    torch.testing.assert_close(model.model.rotations(tokens), expected)


def assert_stops(folder, *words, flags="", doctor_sees_it=True):
    assert passes_doctor(folder) == bool(flags or not doctor_sees_it)
    with pytest.raises((ValueError, RuntimeError)) as stop:
        load(folder, flags)
    for word in words:
        assert word in str(stop.value)
    assert torch.get_default_dtype() == torch.float32


# The same model


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_shards_and_dtypes(tmp_path, usual, shards, dtype, key):
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in TENSORS.items()}
    assert_loads_as(save(tmp_path, {"dtype": ABSENT} | {key: dtype}, tensors, shards), usual)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3"},
        {"dtype": ABSENT},
        {"scale_seq_times": 2.0},
        {"sliding_window": 16, "use_sliding_window": False},
        {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2},  # no layer
    ],
    ids=str,
)
def test_config_spellings(tmp_path, usual, config):
    assert_loads_as(save(tmp_path, config), usual)


@pytest.mark.parametrize("scaling", [None, LINEAR, YARN], ids=["default", "linear", "yarn"])
def test_rope_spellings(tmp_path, usual, scaling):
    parameters = CONFIG["rope_parameters"] | (scaling or {})
    new = save(tmp_path / "new", {"rope_parameters": parameters})
    assert_loads_as(new, new)
    oldest = scaling and changed(scaling, {"type": scaling["rope_type"], "rope_type": ABSENT})
    for name, spelling in (("old", scaling), ("oldest", oldest)):
        config = {"rope_parameters": ABSENT, "rope_theta": 10, "rope_scaling": spelling}
        assert_loads_as(save(tmp_path / name, config), new)
    for key in ("rope_parameters", "rope_scaling"):
        assert_loads_as(usual, new, overriding(**{key: parameters}))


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
    assert_stops(folder, HEAD, "tie_word_embeddings", doctor_sees_it=False)  # it reads no weight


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


def test_a_missing_shard(tmp_path):
    (save(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    assert_stops(tmp_path, "model-00002-of-00002.safetensors")


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (lambda data: codecs.BOM_UTF8 + data, "byte-order mark"),
        (lambda data: data.decode().encode("utf-16"), "UTF-16"),  # as Windows PowerShell writes
        (lambda data: data[:-9], "cut off"),
    ],
    ids=["mark", "utf-16", "cut-off"],
)
def test_a_json_file_that_cannot_be_read(tmp_path, name, spoil, word):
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
    assert_stops(tmp_path, table_name(1), "Qwen3ScaleSeqForCausalLM")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, "sliding"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ({"is_hybrid_swa": True, "hybrid_layer_pattern": [0, 1]}, "sliding"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0}}, "RoPE"),
        ({"partial_rotary_factor": 0.5}, "RoPE"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
    ids=str,
)
def test_a_config_that_the_model_does_not_implement(tmp_path, config, word):
    assert_stops(save(tmp_path, config), word, "not supported")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"rope_parameters": {"rope_theta": float("inf")}}, "rope_theta is inf"),
        ({"rope_parameters": {"rope_theta": "10"}}, "rope_theta is '10'"),
        ({"rope_parameters": LINEAR | {"rope_theta": 10.0, "factor": 0.0}}, "factor is 0.0"),
        ({"rope_parameters": {"rope_theta": 10.0, "factor": 4.0}}, "set its rope_type"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ],
    ids=str,
)
def test_a_number_that_would_spoil_every_answer(tmp_path, config, word):
    assert_stops(save(tmp_path, config), word)


@pytest.mark.parametrize(
    ("entries", "word"),
    [
        ({"rope_scaling": None}, "rope_theta"),
        ({"rope_theta": 500.0}, "rope_theta"),
        ({"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}, "sliding"),
    ],
    ids=str,
)
def test_an_override_that_would_be_half_applied(usual, entries, word):
    assert_stops(usual, word, flags=overriding(**entries))


def test_an_override_of_the_scaling_alone_keeps_the_base_or_stops(tmp_path, usual):
    """One release merges it into rope_parameters, and another replaces them all."""
    merged = save(tmp_path, {"rope_parameters": CONFIG["rope_parameters"] | YARN})
    try:
        assert_loads_as(usual, merged, overriding(rope_scaling=YARN))
    except ValueError:
        assert_stops(usual, "rope_theta is missing", flags=overriding(rope_scaling=YARN))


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


@pytest.mark.parametrize("flags", ["", pytest.param("--trust-remote-code", marks=pytest.mark.slow)])
def test_a_hub_name_is_served_from_the_cache(tmp_path, usual, flags):
    save_as_hub_cache(tmp_path / "hub")
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    with Server("example/hidden-decoding", tmp_path, flags, env=env) as server:
        assert_matches(Reference(usual), scenarios.alone(server, random.Random(0)), FLOAT32)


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
    assert "ImportError: a name has moved" in log

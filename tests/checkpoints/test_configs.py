"""A config means what transformers takes it to mean, to both `doctor` and the server."""

import copy
import json

import pytest
from scale_seq.models.rules.checkpoint import BadCheckpoint, check_config
from transformers import Qwen3Config

from support.folders import (
    ABSENT,
    CONFIG,
    LINEAR,
    YARN,
    assert_loads_as,
    assert_stops,
    changed,
    overriding,
    save,
)
from support.loading import load, single_rank

PLAIN = CONFIG["rope_parameters"]
WINDOW = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}


@pytest.fixture(scope="module", autouse=True)
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    with single_rank(save(folder / "model"), folder):
        yield folder / "model"


def scaled(folder, rope):
    """The clean spelling, which the reference reads."""
    return save(folder / "clean", {"rope_parameters": PLAIN | rope})


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3"},
        {"dtype": ABSENT},
        {"scale_seq_times": 2.0},
        {"sliding_window": 16, "use_sliding_window": False},
        WINDOW | {"max_window_layers": 2},  # no layer
        WINDOW | {"layer_types": ["full_attention"] * 2},
        {"hidden_act": "swish"},
        {"rope_scaling": None, "rope_theta": 10},
        {"unsloth_version": "2026.1", "notes": {"run": [1, None]}, "pretraining_tp": 1},
        {"kv_mirror_layers": [], "sliding_window_size_layerwise": [-1, -1]},
        {"qk_rope_head_dim": 128, "partial_rotary_factor": 1.0, "quantization_config": None},
    ],
    ids=str,
)
def test_spellings_and_harmless_fields(tmp_path, usual, config):
    assert_loads_as(save(tmp_path, config), usual)


@pytest.mark.parametrize(
    "scaling",
    [
        LINEAR,
        YARN,
        {"rope_type": "yarn", "factor": 4},
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_spellings(tmp_path, usual, scaling):
    clean = scaled(tmp_path, scaling)
    oldest = changed(scaling, {"type": scaling["rope_type"], "rope_type": ABSENT})
    spellings = {
        "old": {"rope_parameters": ABSENT, "rope_theta": 10, "rope_scaling": scaling},
        "oldest": {"rope_parameters": ABSENT, "rope_theta": 10, "rope_scaling": oldest},
        "added by hand": {"rope_scaling": scaling},
        "twice": {"rope_parameters": PLAIN | scaling, "rope_scaling": oldest},
    }
    for folder in (clean, *(save(tmp_path / name, config) for name, config in spellings.items())):
        assert_loads_as(folder, clean)
    for key in ("rope_parameters", "rope_scaling"):
        for block in (scaling, PLAIN | scaling):
            assert_loads_as(usual, clean, overriding(**{key: block}))


@pytest.mark.parametrize(
    ("stored", "entries", "result"),
    [
        ({}, {"rope_theta": 500.0}, {"rope_theta": 500.0}),
        ({}, {"rope_parameters": {"rope_theta": 500.0}}, {"rope_theta": 500.0}),
        (YARN, {"rope_theta": 500.0}, YARN | {"rope_theta": 500.0}),
        (YARN, {"rope_scaling": {"factor": 2.0}}, YARN | {"factor": 2.0}),
        (YARN, {"rope_scaling": None}, {}),
        (LINEAR, {"rope_scaling": YARN}, YARN),
    ],
    ids=str,
)
def test_an_override_is_that_config_on_disk(tmp_path, stored, entries, result):
    folder, clean = scaled(tmp_path / "stored", stored), scaled(tmp_path, result)
    assert_loads_as(folder, clean, overriding(**entries))
    assert load(folder, overriding(**entries))[1].context_len == load(clean)[1].context_len


@pytest.mark.parametrize("scaling", [{}, LINEAR, YARN, {"rope_type": "yarn", "factor": 4}], ids=str)
def test_the_context_is_the_servers(tmp_path, scaling):
    folder = scaled(tmp_path, scaling)
    fields = json.loads((folder / "config.json").read_text())
    assert check_config(fields).context_tokens == load(folder)[1].context_len


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale_seq_attn_per_suffix_layerwise", [True, False]),
        ("sliding_window_size_layerwise", [16, -1]),
        ("kv_mirror_layers", [1]),
        ("kv_mirror_imitated_layers", [0]),
        ("qk_rope_head_dim", 64),
        ("is_hybrid_swa", True),
        ("is_causal", False),
        ("partial_rotary_factor", 0.5),
        ("final_logit_softcapping", 30.0),
        ("hidden_act", "gelu"),
        ("quantization_config", {"quant_method": "awq"}),
    ],
    ids=str,
)
def test_a_field_that_the_model_does_not_implement(tmp_path, usual, name, value):
    assert_stops(save(tmp_path, {name: value}), name, "not supported")
    assert_stops(usual, name, flags=overriding(**{name: value}))


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (WINDOW | {"sliding_window": 0}, "sliding_window is 0"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "there is no window"),
        (WINDOW | {"layer_types": ["full_attention", "linear_attention"]}, "layer_types[1]"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, '"dynamic"'),
        ({"rope_scaling": {"rope_type": "yarn"}}, "without a factor"),
        ({"rope_scaling": YARN | {"attn_factor": 0.8}}, "attn_factor"),
        ({"rope_scaling": YARN, "rope_parameters": PLAIN | LINEAR}, "keep the one"),
        ({"rope_theta": 1e6}, "keep the one"),
        ({"rope_parameters": {"rope_theta": float("inf")}}, "rope_theta is Infinity"),
        ({"rope_parameters": {"rope_theta": "10"}}, 'rope_theta is "10"'),
        ({"rope_parameters": PLAIN | LINEAR | {"factor": 0.0}}, "factor is 0.0"),
        ({"rope_parameters": {"rope_theta": 10.0, "factor": 4.0}}, "set its rope_type"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"dtype": ABSENT, "torch_dtype": "bf16"}, '"bfloat16"'),
        ({"head_dim": None}, "head_dim is null"),
        ({"tie_word_embeddings": "false"}, "without quotes"),
        ({"num_key_value_heads": 3}, "no multiple"),
    ],
    ids=str,
)
def test_a_config_that_has_no_one_meaning(tmp_path, config, word):
    assert_stops(save(tmp_path, config), word)


def test_a_field_that_is_given_twice(tmp_path):
    file = save(tmp_path, {"rope_scaling": None}) / "config.json"
    file.write_text(f'{{"rope_scaling": {json.dumps(YARN)}, {file.read_text()[1:]}')
    assert_stops(tmp_path, "rope_scaling twice")


@pytest.mark.parametrize(
    "name", sorted(Qwen3Config().to_dict().keys() & Qwen3Config.__annotations__)
)
def test_what_the_rules_accept_transformers_reads_alike(name):
    num_accepted = 0
    for value in (ABSENT, None, True, 0, 2, 4, 2.0, 1e-5, -1, "2", "false", [], [2], {}):
        fields = changed(CONFIG, {name: value})
        try:
            ours = check_config(fields)
        except BadCheckpoint:
            continue
        num_accepted += 1
        theirs = Qwen3Config(**copy.deepcopy(fields))
        assert ours.rope_parameters == theirs.rope_parameters, value
        for size in ("vocab_size", "head_dim", "num_key_value_heads", "tie_word_embeddings"):
            assert getattr(ours, size) == getattr(theirs, size), value
    assert num_accepted

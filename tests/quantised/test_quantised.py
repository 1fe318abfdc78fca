"""A quantised checkpoint is served as its dequantised model, or refused by name."""

import json
import random
import shlex
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.shapes import QWEN3_8B, W4A16
from benchmarks.specs import parse_server
from scale_seq.models.capacity import Flags, Host
from scale_seq.models.diagnosis import Diagnosis
from scale_seq.models.model_checks import check_model
from scale_seq.models.rules import cards, checkpoint
from support import drafts, quantised, scenarios, speculation
from support.checkpoints import make_config, write_files
from support.commands import edit_config, read_config, scale_seq
from support.folders import ABSENT, assert_stops, changed, doctor, save
from support.launching import H100_MB, resolve
from support.loading import load, single_rank
from support.parallel import cpu_ranks
from support.parity import FLOAT32, assert_matches
from support.quantised import (
    BLOCKS,
    EVERY_KERNEL,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_MIX,
    FP8_STATIC,
    W4,
    W4_MIX,
    by_block,
    compressed,
    plain_twin,
    w4a16,
)
from support.reference import Reference
from support.server import ADMIN, Server

Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
K_SCALE = "model.layers.1.self_attn.k_scale"
STATIC, CHANNELS = compressed(FP8_STATIC), compressed(FP8_CHANNEL)


@pytest.fixture(scope="module", autouse=True)
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    with single_rank(save(folder / "model"), folder):
        yield folder / "model"


def spoilt(folder, recipe, tensors=None, fields=None):
    """`fields` go by their paths in `quantization_config`."""
    config, _, stored = quantised.make(recipe, 2)
    section = json.loads(json.dumps(recipe.config))
    for path, value in (fields or {}).items():
        *parents, name = path.replace("group.", "config_groups.group_0.").split(".")
        owner = section
        for parent in parents:
            owner = owner[parent]
        owner[name] = value
    config["quantization_config"] = section
    return write_files(folder, config, changed(stored, tensors or {}))


AMPERE = cards.Card(cards.AMPERE)


def diagnosed(model, card_gib=None, host=None, **flags):
    diagnosis = Diagnosis()
    with diagnosis.checking("model"):
        check_model(
            diagnosis, str(model), Flags(**flags), (host or Host())._replace(card_gib=card_gib)
        )
    return diagnosis


def test_a_server_gives_the_dequantised_model(tmp_path, usual):
    model = quantised.write(tmp_path / "model", EVERY_KERNEL)
    with Server(model, tmp_path, "--chunked-prefill-size 32", env=ADMIN) as server:
        for path in (model, usual):
            refusal = server.post("/update_weights_from_disk", {"model_path": str(path)})
            assert "quantised checkpoint takes no updates" in refusal.text
        for scenario in (scenarios.alone, scenarios.batch, scenarios.chunks):
            scenarios.check(scenario, server, Reference(plain_twin(model)), FLOAT32)
        assert "MATCH" in scale_seq("verify", model, "--url", server.url).stdout
        other = quantised.write(tmp_path / "other", W4)
        assert "MISMATCH" in scale_seq("verify", other, "--url", server.url, code=1).stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--tp-size 2", "--pp-size 2"])
def test_on_two_ranks(tmp_path, flags):
    model = quantised.write(tmp_path / "model", EVERY_KERNEL)
    env = cpu_ranks(2 if "tp" in flags else 1, 2)
    with Server(model, tmp_path, flags, env=env) as server:
        completions = scenarios.batch(server, random.Random(0))
        assert_matches(Reference(plain_twin(model)), completions, FLOAT32)


@pytest.mark.slow
def test_with_a_plain_draft(tmp_path):
    model = quantised.write(tmp_path / "model", W4)
    flags = drafts.prepare("STANDALONE", tmp_path / "draft")
    with Server(model, tmp_path, flags, env=speculation.ALWAYS) as server:
        scenarios.check(scenarios.batch, server, Reference(plain_twin(model)), FLOAT32)


RAGGED = {"hidden_size": 136, "intermediate_size": 196, "attention_bias": True}
RECIPES = {
    "by block": BLOCKS,
    "fp8": FP8_MIX,
    "fp8 by tensor": quantised.BY_TENSOR,
    "w4a16": W4_MIX,
    "the head too": compressed(w4a16(64), {"lm_head": FP8_BLOCK}),
    "ragged, with biases": replace(
        compressed(w4a16(128, symmetric=False), {"mlp.up": FP8_BLOCK}), shape=RAGGED
    ),
    "a tied head": replace(W4, shape={"tie_word_embeddings": True}),
    "skipped by ending": by_block(["o_proj"], ignored_layers=["o_proj", "mlp.gate"]),
    "skipped by pattern": by_block(["mlp"], modules_to_not_convert=["model.layers.*.mlp"]),
    "layer 1 is not layer 10": replace(
        by_block([r"layers\.1\."], modules_to_not_convert=["model.layers.1"]),
        shape={"num_hidden_layers": 11},
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_cpu_loads_the_dequantised_weights(tmp_path, name):
    model = quantised.write(tmp_path / "model", RECIPES[name])
    assert doctor(model).launch_command, doctor(model)
    ours, plain = (load(folder)[0].state_dict() for folder in (model, plain_twin(model)))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [BLOCKS, FP8_MIX, W4_MIX], ids=["by block", "fp8", "w4a16"])
def test_the_gpus_methods_get_every_code_and_scale(tmp_path, recipe):
    """Up to where sglang's kernels would repack them."""
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.scale_seq.kernels.gemm_w4a16 import dequantise
    from sglang.srt.scale_seq.kernels.operands import Matrix
    from sglang.srt.scale_seq.model.quantised import methods

    folder = quantised.write(tmp_path / "model", recipe)
    with (
        mock.patch.object(methods, "is_cpu", lambda: False),
        mock.patch.object(methods, "get_model", lambda: mock.Mock(kv_cache_dtype="fp8_e4m3")),
        mock.patch.object(compressed_tensors, "_is_cpu", False, create=True),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(
            DefaultModelLoader,
            "load_weights_and_postprocess",
            lambda _, model, weights, *others, **options: model.load_weights(weights),
        ),
    ):
        model, _ = load(folder)
    plain, num_quantised = load(plain_twin(folder))[0], 0
    for name, linear in model.named_modules():
        if not name.endswith("_proj"):
            continue
        expected, parts = plain.get_submodule(name).weight, dict(linear.named_parameters())
        found = parts.get("weight")
        first = name.replace("qkv", "q").replace("gate_up", "gate")
        if scheme := model.quant_config.schemes.get(first):
            scheme = scheme._replace(scale_name=methods.scale_name(scheme))
            num_quantised += 1
            if scheme.bits == 4:  # through its kernel, in Triton's interpreter
                found = dequantise(Matrix(found, linear.weight_scale), expected.dtype).values
            else:
                found = scheme.dequantise(parts, expected.shape[1])
        assert torch.equal(found, expected), name
    assert num_quantised == (6 if recipe is BLOCKS else 7)
    for index, layer in enumerate(model.model.layers if recipe.has_kv_scales else ()):
        assert layer.self_attn.attn.kv_scales.tolist() == pytest.approx(quantised.kv_scales(index))


def test_a_single_scale_may_have_no_dimension(tmp_path):
    scales = {f"{Q}.weight_scale": torch.tensor(0.5), K_SCALE: torch.tensor(0.5).bfloat16()}
    folder = spoilt(tmp_path, FP8_MIX, scales)
    assert doctor(folder).launch_command, doctor(folder)
    codes = quantised.make(FP8_MIX, 2)[2][f"{Q}.weight"].float()
    found = load(folder)[0].model.layers[0].self_attn.qkv_proj.weight
    assert torch.equal(found[: len(codes)], codes / 2)


@pytest.mark.parametrize(
    ("recipe", "name", "tensor", "words"),
    [
        (BLOCKS, f"{Q}.weight_scale_inv", ABSENT, "lacks"),
        (BLOCKS, f"{Q}.weight_scale_inv", torch.ones(2, 4), "calls for [4, 2]"),
        (BLOCKS, f"{Q}.weight_scale_inv", torch.ones(4, 2, dtype=torch.uint8), "is U8"),
        (BLOCKS, f"{Q}.weight", torch.ones(512, 256), "skipped modules"),
        (BLOCKS, f"{Q}.weight", torch.ones(512, 256).to(torch.float8_e5m2), "F8_E4M3"),
        (BLOCKS, f"{DOWN}.weight_scale_inv", torch.ones(2, 4), "unquantised"),
        (BLOCKS, K_SCALE, torch.ones(1), "unused"),
        (CHANNELS, f"{Q}.weight_scale", torch.ones(1), "calls for [512, 1]"),
        (CHANNELS, f"{Q}.weight_scale", torch.zeros(512, 1), "not positive"),
        (STATIC, f"{Q}.input_scale", ABSENT, "lacks"),
        (W4, f"{DOWN}.weight_scale", ABSENT, "lacks"),
        (W4, f"{DOWN}.weight_scale", torch.ones(256, 8), "calls for [256, 4]"),
        (W4, f"{DOWN}.weight_scale", torch.ones(256, 4).tril().log().bfloat16(), "infinity"),
        (W4, f"{DOWN}.weight_zero_point", torch.ones(32, 4).int(), "no place"),
        (W4_MIX, f"{DOWN}.weight_zero_point", ABSENT, "lacks"),
        (W4, f"{DOWN}.weight_g_idx", torch.ones(512).int(), "no place"),
        (W4, K_SCALE, ABSENT, "lacks"),
        (W4, K_SCALE, torch.ones(2), "calls for [1]"),
        (W4, K_SCALE, -torch.ones(1), "not positive"),
        (W4, K_SCALE, torch.tensor([torch.nan]), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_at_fault_is_named(tmp_path, recipe, name, tensor, words):
    assert_stops(spoilt(tmp_path, recipe, {name: tensor}), name, words)


@pytest.mark.parametrize(
    ("recipe", "path", "value"),
    [
        *((BLOCKS, "quant_method", method) for method in ("awq", "gptq", "bitsandbytes", None)),
        (BLOCKS, "weight_block_size", [64, 64]),
        (BLOCKS, "activation_scheme", "static"),
        (BLOCKS, "scale_fmt", "ue8m0"),
        (BLOCKS, "modules_to_not_convert", "lm_head"),
        (CHANNELS, "group.input_activations", None),
        (CHANNELS, "group.input_activations.type", "int"),
        (CHANNELS, "group.weights.num_bits", 4),
        (CHANNELS, "group.weights.strategy", "group"),
        (CHANNELS, "group.output_activations", quantised.KV_SCHEME),
        (CHANNELS, "group.weights.symmetric", False),
        (W4, "group.weights.num_bits", 8),
        (W4, "group.weights.actorder", "group"),
        (W4, "group.weights.group_size", 16),
        (W4, "group.input_activations", quantised.KV_SCHEME),
        (W4, "group.format", "marlin-24"),
        (W4, "group.weights", None),
        (W4, "config_groups", ["Linear"]),
        (W4, "quantization_status", "frozen"),
        (W4, "transform_config", {"config_groups": {"R1": {"type": "hadamard"}}}),
        (W4, "sparsity_config", {"format": "sparse-24-bitmask"}),
        (W4, "kv_cache_scheme.strategy", "attn_head"),
        (W4, "kv_cache_scheme.type", "int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_no_test_shows_right_is_named(tmp_path, recipe, path, value):
    folder = spoilt(tmp_path, recipe, fields={path: value})
    assert_stops(folder, "quantization_config", path.removeprefix("group."))


def test_a_broken_pattern_is_named(tmp_path):
    assert_stops(spoilt(tmp_path, W4, fields={"ignore": ["re:*mlp"]}), "re:*mlp", "regular")


def test_a_plain_server_takes_no_quantised_update():
    from sglang.srt.scale_seq.rules import checkpoint

    config = quantised.make(W4, 2)[0]
    with pytest.raises(ValueError, match="the new checkpoint is quantised"):
        checkpoint.check_same_settings(config, config | {"quantization_config": W4.config})


@pytest.mark.parametrize(
    ("flags", "capability", "dtype"),
    [
        ("", (9, 0), "fp8_e4m3"),
        ("--quantization compressed-tensors", (8, 9), "fp8_e4m3"),
        ("--kv-cache-dtype bfloat16", (9, 0), "bfloat16"),
        ("--attention-backend flashinfer", (9, 0), "auto"),
        ("--attention-backend fa3", (8, 9), "auto"),
        ("", (8, 0), "auto"),
    ],
)
def test_kv_scales_choose_fp8_where_it_runs(tmp_path, flags, capability, dtype):
    args = resolve(spoilt(tmp_path, W4), flags, gpu_mb=H100_MB, capability=capability)
    assert args.kv_cache_dtype == dtype


def test_launches_that_do_not_fit(tmp_path, usual):
    model = spoilt(tmp_path, W4)
    for folder, method, words in [
        (model, "fp8", "quantised already"),
        (usual, "compressed-tensors", "needs a checkpoint with"),
    ]:
        with pytest.raises(ValueError, match=words):
            resolve(folder, f"--quantization {method}", gpu_mb=H100_MB)
        assert words in str(diagnosed(folder, 80, quantization=method))
    for flag in ("--enable-deterministic-inference", "--enable-memory-saver"):
        with pytest.raises(
            ValueError, match=f"not supported with {flag}|{flag} is not supported with"
        ):
            resolve(model, flag, gpu_mb=H100_MB)


@pytest.mark.parametrize(
    ("name", "scheme"), [("w4a16", "W4A16 in groups of 128"), ("fp8-block", "FP8 by block")]
)
def test_the_benchmarks_servers_keep_every_projection_quantised(tmp_path, name, scheme):
    from sglang.srt.scale_seq.rules import checkpoint

    model, flags = QWEN3_8B.write(tmp_path, 8), shlex.join(parse_server(name, 8).flags)
    args = resolve(model, flags, gpu_mb=H100_MB)
    fields = read_config(model) | json.loads(args.json_model_override_args)
    schemes = checkpoint.gpu_schemes(checkpoint.check_config(fields), 1, Host().card)
    assert list(map(str, schemes.values())) == [scheme] * 7 * 36
    assert args.kv_cache_dtype == "fp8_e4m3"


def test_doctor_sizes_the_8b_shape(tmp_path):
    """6,945,767,424 weights take 17/32 of a byte each, beside the head and the norms."""
    file = QWEN3_8B.write(tmp_path, 8) / "config.json"
    edit_config(tmp_path, quantization_config=W4A16 | {"kv_cache_scheme": quantised.KV_SCHEME})
    found = diagnosed(file, 24e9 / 2**30).capacity
    assert found["weight_bytes"] == 6_945_767_424 * 17 // 32 + 2 * (151_936 * 4096 + 308_224)
    assert found["kv_bytes_per_token"] == 8 * 36 * 2 * 1024
    assert found["pool_tokens"] >= 20_000
    for unquantised in (
        diagnosed(file, 24, kv_cache_dtype="bfloat16"),
        diagnosed(file, 24, Host(card=AMPERE)),
    ):
        assert unquantised.capacity["kv_bytes_per_token"] == 2 * found["kv_bytes_per_token"]


def test_doctor_names_what_a_gpu_dequantises(tmp_path):
    model = spoilt(tmp_path, W4)
    assert "dequantised" not in str(diagnosed(model, 80, tp_size=4))
    model = spoilt(tmp_path, replace(W4, shape={"intermediate_size": 384}))
    assert "no kernel takes model.layers.0.mlp.down_proj" in str(diagnosed(model, 80, tp_size=2))
    model = spoilt(tmp_path, W4_MIX)
    assert "no kernel takes model.layers.1.self_attn.q_proj" in str(diagnosed(model, 80))


def test_a_dense_sparsity_config_changes_nothing(tmp_path):
    dense = {"format": "dense", "sparsity_structure": "unstructured", "global_sparsity": 0.1}
    plain, model = (
        spoilt(tmp_path / "a", W4),
        spoilt(tmp_path / "b", W4, {}, {"sparsity_config": dense}),
    )
    assert doctor(model).launch_command
    torch.testing.assert_close(load(model)[0].state_dict(), load(plain)[0].state_dict())


def test_quantised_tables_get_the_pattern_to_ignore(tmp_path):
    scale = {"model.scale_seq_embed_tokens_list.0.weight_scale": torch.ones(301, 1)}
    assert_stops(spoilt(tmp_path, W4, scale), '"re:.*embed_tokens.*"')


@pytest.mark.parametrize(
    ("shape", "on_ampere"),
    [
        ({"hidden_size": 256, "intermediate_size": 256}, 14),
        ({"hidden_size": 256, "intermediate_size": 208}, 8),
        ({"hidden_size": 256, "intermediate_size": 256, "attention_bias": True}, 6),
    ],
)
def test_fp8_on_ampere_leaves_out_what_marlin_cannot_take(shape, on_ampere):
    config = checkpoint.check_config(make_config(2, **shape))
    assert len(checkpoint.fp8_at_load(config, 1, AMPERE)) == on_ampere
    assert len(checkpoint.fp8_at_load(config, 1, cards.Card(cards.HOPPER))) == 14


def test_doctor_assumes_the_oldest_card(tmp_path):
    model = spoilt(tmp_path, W4)

    def pool(*options):
        found = scale_seq("doctor", model, "--gpu-memory", 24, "--json", *options).stdout
        return json.loads(found)["capacity"]["kv_bytes_per_token"]

    assert pool() == pool("--compute-capability", "8.6") == 2 * pool("--compute-capability", "8.9")

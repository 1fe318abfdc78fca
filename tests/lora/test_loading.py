"""An adapter is served as PEFT saved it, or refused by name; and it comes and goes in service."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support import adapters, commands
from support.adapters import Adapter, load, load_payloads, unload
from support.in_flight import Running, slowed
from support.parity import FLOAT32, assert_matches, gap, random_prompt
from support.reference import Reference
from support.replies import assert_refused
from support.server import Completion, generate_body
from support.trainer import flatten

ALL = {"target_modules": "all-linear"}
SERVED = {
    "peft's defaults": {},
    "use_rslora": {**ALL, "use_rslora": True, "lora_dropout": 0.1},
    "patterns": {
        **ALL,
        "rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 20},
        "alpha_pattern": {"v_proj": 3, r"^model\.layers\.0\..*down_proj": 24.5},
    },
    "one layer": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": 1},
    "exclusions": {**ALL, "exclude_modules": ["q_proj", "layers.0.mlp.down_proj"]},
    "an expression": {"target_modules": r".*\.0\.self_attn\.[qk]_proj"},
}
# With a word of the refusal.
REFUSED = {
    "use_dora": {"use_dora": True},
    "lora_bias": {"lora_bias": True},
    "modules_to_save": {"modules_to_save": ["scale_seq_embed_tokens_list.0"]},
    "trainable_token_indices": {"trainable_token_indices": [1, 2]},
    "pissa": {"init_lora_weights": "pissa"},
    "embed_tokens": {"target_modules": ["q_proj", "embed_tokens"]},
    "scale_seq_embed_tokens_list": {"target_modules": ["q_proj", "scale_seq_embed_tokens_list.1"]},
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "--max-lora-rank 25": {"r": 25},
}
GOOD = Adapter(4, ("q_proj", "down_proj"))
FIRST = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def with_peft(model, fields):
    """On our transformers model."""
    torch.manual_seed(0)
    config = LoraConfig(
        **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | fields
    )
    return get_peft_model(commands.load(model), config)


def assert_serves(server, name, reference):
    completion = server.generate(list(range(40, 60)), 4, lora_path=name)
    assert_matches(reference, [completion], FLOAT32)
    assert not gap(Reference(server.model), [completion]).within(FLOAT32)


@pytest.mark.parametrize("kind", SERVED)
def test_a_trained_adapter_is_served_as_it_was_saved(server, tmp_path, kind):
    trained, ids = with_peft(server.model, SERVED[kind]), torch.tensor(commands.prompts(12))
    optimizer = torch.optim.Adam(trained.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        trained(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    trained.save_pretrained(tmp_path / "adapter", safe_serialization=kind != "one layer")
    trained.merge_and_unload().save_pretrained(tmp_path / "merged")
    response = load(server, kind, tmp_path / "adapter")
    assert response.ok, response.text
    assert_serves(server, kind, Reference(tmp_path / "merged"))
    assert unload(server, kind).ok


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
@pytest.mark.parametrize("word", REFUSED)
def test_what_cannot_be_applied_whole_is_refused_by_name(server, tmp_path, word):
    with_peft(server.model, REFUSED[word]).save_pretrained(tmp_path)
    assert_refused(load(server, "refused", tmp_path), word)
    assert_refused(server.post("/generate", generate_body([1], 1, lora_path="refused")), "refused")


def test_a_damaged_adapter_is_refused_by_name(server, tmp_path):
    settings, tensors = GOOD.settings, GOOD.tensors(server.model)
    first, deeper = tensors[FIRST], FIRST.replace("layers.0", "layers.2")
    for word, changed_settings, changed_tensors in [
        ("q_proj.lora_A is missing", {}, {FIRST: None}),
        ("v_proj.lora_A is missing", {"target_modules": ["q_proj", "v_proj", "down_proj"]}, {}),
        ("down_proj.lora_A is not on", {"target_modules": ["q_proj"]}, {}),
        ("layers.2.self_attn.q_proj", {}, {deeper: first.clone()}),
        ("has shape [4, 127]", {}, {FIRST: first[:, 1:].clone()}),
        ("correct r", {"r": 8}, {}),
        ("NaN", {}, {FIRST: first / 0}),
        ("torch.int8", {}, {FIRST: first.char()}),
        ("lora_alpha", {"lora_alpha": "16"}, {}),
        ("peft_type", {"peft_type": "IA3"}, {}),
        ("no regular expression", {"rank_pattern": {"(": 2}}, {}),
    ]:
        kept = {k: v for k, v in (tensors | changed_tensors).items() if v is not None}
        adapters.write_files(tmp_path, settings | changed_settings, kept)
        assert_refused(load(server, "damaged", tmp_path), word)
    file = adapters.write_files(tmp_path, settings, tensors) / "adapter_model.safetensors"
    assert_refused(load(server, "thin", tmp_path), "already loaded")
    assert_refused(load(server, "", tmp_path), "give it a name")
    file.write_bytes(file.read_bytes()[:-1])
    assert_refused(load(server, "damaged", tmp_path), "cut off")
    file.unlink()
    assert_refused(load(server, "damaged", tmp_path), "has no adapter_model.safetensors")
    for path in (server.model, tmp_path / "nowhere"):
        assert_refused(load(server, "damaged", path), "has no adapter_config.json")
    assert_refused(unload(server, "damaged"), "damaged")


def test_an_adapter_from_tensors(server):
    tensors, reference = GOOD.tensors(server.model), GOOD.merge(Reference(server.model))
    sums = {name: hashlib.sha256(each.numpy()).hexdigest() for name, each in tensors.items()}
    bucket = flatten(tensors)
    flat = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
    for payload, fields in [
        (tensors, {"expected_checksums": sums}),
        (flat, {"load_format": "flattened_bucket"}),
    ]:
        assert load_payloads(server, "sent", GOOD.settings, [payload], **fields).ok
        assert_serves(server, "sent", reference)
        assert unload(server, "sent").ok
    asked = server.post("/generate", generate_body([1], 1, lora_path="sent"))
    assert_refused(asked, "from tensors again")
    wrong = {"expected_checksums": sums | {FIRST: "0"}}
    assert_refused(load_payloads(server, "sent", GOOD.settings, [tensors], **wrong), FIRST)
    assert_refused(load_payloads(server, "sent", GOOD.settings, [{}]), "no named tensors")
    assert_refused(load_payloads(server, "sent", GOOD.settings, []), "serialized_named_tensors")


def test_more_adapters_than_slots(server, tmp_path):
    adapters.check_more_adapters_than_slots(server, tmp_path, FLOAT32)


def test_pinned_adapters_leave_a_slot(server, mixed, tmp_path, rng):
    folder, names = GOOD.write(server.model, tmp_path), ["a", "b", "c"]
    for name in names:
        assert load(server, name, folder, pinned=True).ok
    assert_refused(load(server, "d", folder, pinned=True), "pin fewer")
    everyone = [*names, *adapters.NAMES]
    references = dict.fromkeys(names, GOOD.merge(Reference(server.model))) | mixed.by_name
    prompts = [random_prompt(rng, 5) for _ in everyone]
    completions = server.generate_batch(prompts, 3, lora_path=everyone)
    for name, completion in zip(everyone, completions, strict=True):
        assert_matches(references[name], [completion], FLOAT32)
    assert all(unload(server, name).ok for name in names)


def test_a_name_that_is_loaded_again_reuses_no_kv(server, tmp_path, rng):
    prompt = random_prompt(rng, 30)
    for adapter in (Adapter(4, seed=1), Adapter(4, seed=2)):
        assert load(server, "policy", adapter.write(server.model, tmp_path)).ok
        completion = server.generate(prompt, 3, -1, lora_path="policy")
        assert completion.meta["cached_tokens"] == 0
        assert_matches(adapter.merge(Reference(server.model)), [completion], FLOAT32)
        assert unload(server, "policy").ok
    assert_serves(server, "policy", adapter.merge(Reference(server.model)))  # sglang reloads it
    assert unload(server, "policy").ok


def test_an_unload_waits_for_its_requests_however_they_end(server, tmp_path):
    assert load(server, "leaving", GOOD.write(server.model, tmp_path)).ok
    too_long = generate_body([1] * 500, 1, lora_path="leaving")
    assert_refused(server.post("/generate", too_long), "Shorten")
    samples = generate_body([1, 2], 2, lora_path="leaving", sampling_params={"n": 3})
    samples["sampling_params"]["max_new_tokens"] = 2
    assert len(server.post("/generate", samples).json()) == 3
    with slowed(server), ThreadPoolExecutor(1) as pool:
        aborted, left, kept = (Running(server, [1, 2], 30, lora_path="leaving") for _ in range(3))
        unloading = pool.submit(unload, server, "leaving")
        assert server.post("/abort_request", {"rid": aborted.rid}).ok
        left.response.close()
        assert not unloading.done()
        completion = kept.result()
        assert unloading.result(timeout=30).ok
    assert len(completion.output) == 30
    assert_matches(GOOD.merge(Reference(server.model)), [completion], FLOAT32)
    server.assert_idle()


def test_a_name_means_what_was_loaded_last_under_traffic(server, tmp_path, rng):
    """A request that names an unloaded adapter would have sglang load its folder again."""
    versions, prompt = [Adapter(4, seed=seed) for seed in range(8)], random_prompt(rng, 9)
    references = [each.merge(Reference(server.model)) for each in versions]
    folders = [each.write(server.model, tmp_path / str(each.seed)) for each in versions]
    done, body = threading.Event(), generate_body(prompt, 3, -1, lora_path="swapped")

    def traffic():
        return [server.post("/generate", body) for _ in iter(done.is_set, True)]

    assert load(server, "swapped", folders[0]).ok
    with ThreadPoolExecutor(4) as pool:
        users = [pool.submit(traffic) for _ in range(4)]
        try:
            for folder, reference in zip(folders[1:], references[1:], strict=True):
                assert unload(server, "swapped").ok
                response = load(server, "swapped", folder)
                assert response.ok, response.text
                assert_serves(server, "swapped", reference)
        finally:
            done.set()
    replies = [reply for user in users for reply in user.result()]
    assert all(reply.ok or "swapped" in reply.text for reply in replies)
    answers = [Completion.parse(prompt, reply.json()) for reply in replies if reply.ok]
    assert answers
    for each in {tuple(answer.output): answer for answer in answers}.values():
        assert any(gap(reference, [each]).within(FLOAT32) for reference in references)
    assert unload(server, "swapped").ok


def test_peft_has_a_default_for_what_a_config_leaves_out(server, tmp_path):
    tensors = (adapter := Adapter(8, ("q_proj", "v_proj"))).tensors(server.model)
    doubled = {name: 2 * each if "lora_B" in name else each for name, each in tensors.items()}
    settings = {key: adapter.settings[key] for key in ("peft_type", "target_modules")}
    assert load(server, "bare", adapters.write_files(tmp_path, settings, doubled)).ok
    assert_serves(server, "bare", adapter.merge(Reference(server.model)))
    assert unload(server, "bare").ok


@pytest.mark.parametrize("start", [False, "gaussian", "eva", "orthogonal", "nora", "mica"])
def test_a_start_that_leaves_the_base_model_as_it_is(server, tmp_path, start):
    settings = GOOD.settings | {"init_lora_weights": start}
    adapters.write_files(tmp_path, settings, GOOD.tensors(server.model))
    assert load(server, "started", tmp_path).ok
    assert_serves(server, "started", GOOD.merge(Reference(server.model)))
    assert unload(server, "started").ok

"""Each request gets the answer of the model with its own adapter merged, on every route."""

import pytest
import torch

from support import adapters, mixing, parallel, quantised, scenarios, sessions, windows
from support.adapters import AT_START, PROJECTIONS, Adapter
from support.checkpoints import write_checkpoint
from support.colocated import Colocated
from support.embeds import SoftClient
from support.parity import BFLOAT16, FLOAT32, Gap, assert_close, assert_matches, random_prompt
from support.reference import Reference
from support.replies import answer, assert_refused
from support.server import ADMIN, Server, generate_body

MESSAGES = [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_mixed_batches_match_the_merged_models(server, mixed, scenario):
    scenarios.check(scenario, adapters.mixing(server), mixed, FLOAT32)


def test_mixed_chunks(server, mixed):
    mixing.check_decoding_beside_a_long_prompt(adapters.mixing(server), mixed, FLOAT32)


@pytest.mark.parametrize("left_out", PROJECTIONS)
def test_one_lost_projection_exceeds_even_the_gpu_tolerance(tmp_path, rng, left_out):
    model = write_checkpoint(tmp_path, 3)
    whole, part = (Adapter(3).merge(Reference(model)) for _ in range(2))
    base = Reference(model).model.state_dict()
    part.model.load_state_dict({k: v for k, v in base.items() if left_out in k}, strict=False)
    ids = random_prompt(rng, 40)
    found = Gap.between(whole.logprobs(ids), part.logprobs(ids))
    assert found.mean > 2 * BFLOAT16.mean and found.largest > 2 * BFLOAT16.largest


def test_no_kv_is_shared(server, mixed):
    adapters.check_no_kv_is_shared(server, mixed, FLOAT32)


def test_an_extra_key_cannot_pose_as_an_adapter(server, mixed, rng):
    from sglang.srt.lora.lora_registry import LoRARef

    prompt = random_prompt(rng, 30)
    server.generate(prompt, 1, lora_path="thin")
    key = LoRARef.deterministic_id("thin", str(server.model.parent / "thin"))
    completions = [server.generate(prompt, 3, -1, extra_key=key) for _ in range(2)]
    assert [c.meta["cached_tokens"] for c in completions] == [0, 29]
    assert_matches(mixed.by_name[None], completions, FLOAT32)


def test_input_embeds(server, rng):
    client, prompt = SoftClient(server), random_prompt(rng, 20)
    plain = client.generate(prompt, 3, -1)
    assert_matches(client.reference, [plain], FLOAT32)
    adapted = [client.generate(prompt, 3, -1, lora_path="wide") for _ in range(2)]
    assert [c.meta["cached_tokens"] for c in adapted] == [0, 19]
    assert_matches(AT_START["wide"].merge(client.reference), adapted, FLOAT32)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_session_may_change_its_adapter(server, mixed, streaming):
    chat, names = sessions.Chat(server, streaming), ["thin", "thin", "wide", None, "some"]
    for name in names:
        assert_matches(mixed.by_name[name], [chat.say(6, lora_path=name)], FLOAT32)
    assert [turn.meta["cached_tokens"] > 0 for turn in chat.turns] == [0, 1, 0, 0, 0]
    sessions.close_session(server, chat.id)
    server.assert_idle()


@pytest.mark.parametrize(
    "naming", [{"model": "base:wide"}, {"model": "wide"}, {"model": "base", "lora_path": "wide"}]
)
def test_every_route_takes_an_adapter(server, mixed, naming, rng):
    def ask(route, **body):
        return answer(server, route, body | naming)

    talker, greedy = mixed.by_name["wide"], {"temperature": 0}
    text = talker.greedy(talker.chat_prompt(MESSAGES), 5)
    assert text != mixed.by_name[None].greedy(talker.chat_prompt(MESSAGES), 5)
    reply = ask("/v1/completions", prompt=talker.chat_prompt(MESSAGES), max_tokens=5, n=2, **greedy)
    assert [choice["text"] for choice in reply["choices"]] == [text] * 2
    reply = ask("/v1/chat/completions", messages=MESSAGES, max_tokens=5, **greedy)
    assert reply["choices"][0]["message"]["content"] == text
    reply = ask("/v1/responses", input="Why?", max_output_tokens=5, **greedy)
    assert reply["output"][0]["content"][0]["text"] == text
    assert (
        ask("/v1/messages", messages=MESSAGES, max_tokens=5, **greedy)["content"][0]["text"] == text
    )
    reply = ask("/api/chat", messages=MESSAGES, stream=False, options={"num_predict": 5, **greedy})
    assert reply["message"]["content"] == text
    query = random_prompt(rng, 9)
    scores = ask("/v1/score", query=query, items=[[1]], label_token_ids=[3, 99])["scores"]
    assert_close(torch.tensor(scores[0]).log(), talker.distributions([*query, 1])[-1, [3, 99]])


def test_an_unknown_adapter_is_refused_by_name(server):
    assert set(AT_START) < {card["id"] for card in server.get("/v1/models").json()["data"]}
    assert_refused(server.post("/generate", generate_body([1], 1, lora_path="thinn")), "thinn")
    for route in ("/v1/chat/completions", "/v1/messages"):
        body = {"model": "base:thinn", "messages": MESSAGES, "max_tokens": 1}
        assert_refused(server.post(route, body), "thinn")
    batch = generate_body([[1], [2], [3]], 1, lora_path=["thin", "wide"])
    assert_refused(server.post("/generate", batch), "lora_path must be")


def test_adapters_outlive_a_release_and_an_update(server, tmp_path):
    trainer = Colocated(server, tmp_path, FLOAT32)
    try:
        adapters.check_a_trainers_step(trainer)
    finally:
        assert trainer.from_path(server.model).ok


@pytest.mark.slow
def test_embeddings(model, mixed, tmp_path, rng):
    prompts = [random_prompt(rng, 20)] * len(adapters.NAMES)
    with Server(model, tmp_path, f"--is-embedding {adapters.prepare(model)}") as server:
        replies = answer(server, "/encode", {"input_ids": prompts, "lora_path": adapters.NAMES})
    states = torch.stack([each.states(prompts[0])[-1] for each in mixed.by_name.values()])
    assert_close([reply["embedding"] for reply in replies], torch.nn.functional.normalize(states))


@pytest.mark.slow
def test_beside_a_quantised_checkpoint(tmp_path):
    model = quantised.write(tmp_path / "model", quantised.compressed(quantised.w4a16(128)))
    plain = quantised.plain_twin(model)
    with Server(model, tmp_path, adapters.prepare(plain)) as server:
        mixed = adapters.Mixed(Reference(plain))
        scenarios.check(scenarios.batch, adapters.mixing(server), mixed, FLOAT32)


@pytest.mark.slow
def test_with_a_sliding_window(tmp_path):
    model = write_checkpoint(tmp_path / "model", 2, **windows.window(24, 0))
    mixed = adapters.Mixed(Reference(model))
    with Server(model, tmp_path, f"--chunked-prefill-size 32 {adapters.prepare(model)}") as server:
        scenarios.check(scenarios.chunks, adapters.mixing(server), mixed, FLOAT32)
        adapters.check_no_kv_is_shared(server, mixed, FLOAT32)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [parallel.TP, parallel.TP_ONE_KV_HEAD], ids=["tp", "one head"])
def test_tensor_parallel(layout, tmp_path):
    streams, differences, flags = layout
    model = write_checkpoint(tmp_path / "model", streams, **differences)
    flags += f" --chunked-prefill-size 32 {adapters.prepare(model)}"
    with Server(model, tmp_path, flags, env=parallel.cpu_ranks(2) | ADMIN) as server:
        for scenario in (scenarios.batch, scenarios.chunks):
            mixed = adapters.Mixed(Reference(model))
            scenarios.check(scenario, adapters.mixing(server), mixed, FLOAT32)
        new = Adapter(5)
        good = new.tensors(model)
        half = adapters.load_payloads(
            server, "new", new.settings, [good, dict([*good.items()][1:])]
        )
        assert_refused(half, "lora_A is missing")
        assert adapters.load_payloads(server, "new", new.settings, [good, good]).ok
        completion = server.generate([1, 2, 3], 4, lora_path="new")
        assert_matches(new.merge(Reference(model)), [completion], FLOAT32)

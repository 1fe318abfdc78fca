"""Each route agrees with the reference or says no, and the server outlives every request."""

import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import VOCAB_SIZE, table_name, write_checkpoint
from support.parity import FLOAT32, assert_close, assert_matches, random_prompt
from support.reference import Reference
from support.replies import answer, assert_refused
from support.server import ADMIN, Completion, Server, generate_body, unused_models
from support.sessions import close_session, open_session, turn
from surface import surface

SMALL = "--max-total-tokens 384 --chunked-prefill-size 32"
FLAGS = (
    "--page-size 4 --enable-streaming-session --enable-fp32-lm-head "
    "--return-hidden-states-mode full"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def generating(model, tmp_path_factory):
    flags = f"{SMALL} {FLAGS} --admin-api-key {ADMIN['SGLANG_ADMIN_API_KEY']}"
    with Server(model, tmp_path_factory.mktemp("generating"), flags, env=ADMIN) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(model, tmp_path_factory):
    with Server(model, tmp_path_factory.mktemp("embedder"), f"{SMALL} --is-embedding") as server:
        yield server


@pytest.fixture
def server(generating, reference):
    """Whatever a test sends, afterwards the server answers rightly and holds no slot."""
    yield generating
    assert_matches(reference, [generating.generate([1, 2, 3], 2)], FLOAT32)
    generating.assert_idle()


def test_top_and_chosen_logprobs(server, reference, rng):
    prompt, chosen = random_prompt(rng, 45), [0, 17, VOCAB_SIZE - 1]
    body = generate_body(prompt, 4, top_logprobs_num=5, token_ids_logprob=chosen)
    body["sampling_params"]["n"] = 2
    samples = answer(server, "/generate", body)
    assert len(samples) == 2
    for sample in samples:
        meta = sample["meta_info"]
        expected = reference.distributions(Completion.parse(prompt, sample).ids)[:-1]
        for kind, values in (("top", expected.topk(5).values), ("token_ids", expected[:, chosen])):
            rows = meta[f"input_{kind}_logprobs"][1:] + meta[f"output_{kind}_logprobs"]
            assert_close([[entry[0] for entry in row] for row in rows], values)


def test_unlike_requests_share_a_batch(server, reference, rng):
    """Each asks for other log-probabilities than its neighbours, or for none."""
    kinds = list(itertools.product((0, 4), (0, -1), (0, 3), (None, [5, 9])))
    prompts = [random_prompt(rng, rng.randrange(2, 12)) for _ in kinds]
    bodies = [
        generate_body(prompt, new, start, top_logprobs_num=top, token_ids_logprob=chosen)
        for prompt, (new, start, top, chosen) in zip(prompts, kinds, strict=True)
    ]
    bodies += [generate_body([7, 8], new, return_logprob=False) for new in (0, 9)]
    rng.shuffle(bodies)
    answer(server, "/slow_down", {"forward_sleep_time": 0.05})
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: answer(server, "/generate", body), bodies))
    answer(server, "/slow_down", {"forward_sleep_time": None})
    for body, reply in zip(bodies, replies, strict=True):
        completion = Completion.parse(body["input_ids"], reply)
        if body["return_logprob"] and body["sampling_params"]["max_new_tokens"]:
            assert_matches(reference, [completion], FLOAT32)
            if body["token_ids_logprob"]:
                last = completion.meta["output_token_ids_logprobs"][-1]
                expected = reference.distributions(completion.ids)[-2, [5, 9]]
                assert_close([entry[0] for entry in last], expected)


def test_score(server, reference, rng):
    query, labels = random_prompt(rng, 37), [3, 99, 200]
    items = [random_prompt(rng, length) for length in (1, 6, 40)]
    body = {"query": query, "items": items, "label_token_ids": labels}
    expected = torch.stack([reference.distributions(query + item)[-1, labels] for item in items])
    assert_close(torch.tensor(answer(server, "/v1/score", body)["scores"]).log(), expected)
    normalised = answer(server, "/v1/score", {**body, "apply_softmax": True})["scores"]
    assert_close(normalised, expected.softmax(-1))


def test_hidden_states(server, reference, rng):
    completion = server.generate(random_prompt(rng, 9), 3, return_hidden_states=True)
    states = [torch.tensor(part).view(-1, 128) for part in completion.meta["hidden_states"]]
    assert_close(torch.cat(states), reference.states(completion.ids)[:-1])


def test_embeddings(embedder, reference, rng):
    prompts = [random_prompt(rng, length) for length in (1, 20, 75)]
    expected = torch.stack([reference.states(prompt)[-1] for prompt in prompts])
    expected = torch.nn.functional.normalize(expected)
    native = answer(embedder, "/encode", {"input_ids": prompts})
    assert_close([item["embedding"] for item in native], expected)
    cached = answer(embedder, "/v1/embeddings", {"model": "m", "input": prompts})["data"]
    assert_close([item["embedding"] for item in cached], expected)
    embedder.assert_idle()


def test_routes_of_another_kind_of_server(server, embedder):
    assert_refused(server.post("/encode", {"text": "a"}), "--is-embedding")
    assert_refused(server.post("/v1/embeddings", {"model": "m", "input": "a"}), "--is-embedding")
    assert_refused(embedder.post("/generate", generate_body([1], 2)), "--is-embedding")
    for each in (server, embedder):
        assert_refused(each.post("/v1/rerank", {"query": "a", "documents": ["b"]}), "scoring head")
        assert_refused(each.post("/v1/classify", {"model": "m", "input": "a"}), "scoring head")
        assert_refused(each.post("/classify", {"text": "a"}), "scoring head")
    score = {"query": "a", "items": ["b"], "label_token_ids": [1]}
    assert_refused(embedder.post("/v1/score", score), "scoring head")
    assert answer(embedder, "/encode", {"text": "a"})["embedding"]


def test_a_session_branches(server, reference, rng):
    session = open_session(server)
    first = turn(server, [], random_prompt(rng, 41), id=session)
    after = {"id": session, "rid": first.meta["id"]}
    turns = [
        turn(server, first.ids, random_prompt(rng, 7), **after),
        turn(server, first.ids[:18], random_prompt(rng, 7), **after, offset=18),
        turn(server, first.prompt, random_prompt(rng, 7), **after, drop_previous_output=True),
        turn(server, first.ids, random_prompt(rng, 35), **after),
    ]
    replacing = generate_body([4], 5, -1, session_params={**after, "replace": True})
    replaced = server.post("/generate", replacing)
    if replaced.ok:
        turns.append(Completion.parse([*first.ids, 4], replaced.json()))
    else:  # newer releases have dropped it
        assert_refused(replaced, "replace is not supported")
    assert turns[0].meta["cached_tokens"] >= 40
    assert_matches(reference, [first, *turns], FLOAT32)
    # The new ids would fit, but not on top of the history.
    too_long = generate_body(random_prompt(rng, server.longest_prompt), 1, session_params=after)
    assert_refused(server.post("/generate", too_long), "length")
    close_session(server, session)
    closed = generate_body([1], 1, session_params=after)
    assert_refused(server.post("/generate", closed), "does not exist")


def test_a_streaming_session(server, reference, rng):
    """Its KV stays in its slots between turns, while other requests churn the pool."""
    session, history, turns = open_session(server, streaming=True), [], []
    for length in (21, 6, 39):
        turns.append(turn(server, history, random_prompt(rng, length), id=session))
        assert turns[-1].meta["cached_tokens"] >= len(history) - 4
        history = turns[-1].ids
        server.generate(random_prompt(rng, 200), 1, 199)
    server.post("/flush_cache")
    server.generate(random_prompt(rng, 200), 1, 199)
    turns.append(turn(server, history, random_prompt(rng, 3), id=session))
    assert_matches(reference, turns, FLOAT32)
    close_session(server, session)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_pausing(server, reference, rng, mode):
    prompt = random_prompt(rng, 10)
    answer(server, "/slow_down", {"forward_sleep_time": 0.1})
    stream = server.post("/generate", generate_body(prompt, 60, stream=True), stream=True)
    events = (line[6:] for line in stream.iter_lines() if line.startswith(b"data: {"))
    next(events)
    answer(server, "/pause_generation", {"mode": mode})
    answer(server, "/slow_down", {"forward_sleep_time": None})
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.generate, random_prompt(rng, 12), 3)
        update = server.post("/update_weights_from_disk", {"model_path": str(server.model)})
        assert not held.done()
        answer(server, "/continue_generation", {})
    if mode == "in_place":
        assert_refused(update, "pause with mode retract")
    else:
        assert update.ok, update.text
    completion = Completion.parse(prompt, json.loads(list(events)[-1]))
    assert (len(completion.output) < 60) == (mode == "abort")
    assert completion.meta["num_retractions"] == (mode == "retract")
    assert_matches(reference, [completion, held.result()], FLOAT32)


def test_weights_are_read_by_their_checkpoint_names(server):
    tensors = load_file(server.model / "model.safetensors")
    fused = [f"model.layers.1.{part}_proj.weight" for part in ("self_attn.v", "mlp.up")]
    for name in (table_name(0), table_name(3), *fused, "model.norm.weight", "lm_head.weight"):
        found = answer(server, "/get_weights_by_name", {"name": name, "truncate_size": 3})
        assert found == tensors[name][:3].float().tolist(), name
    assert server.post("/get_weights_by_name", {"name": table_name(4)}).status_code == 400


def test_a_refused_route_says_why(server):
    offered = server.get("/openapi.json").json()["paths"]
    routes = [route for route in surface.REFUSED_ROUTES if route in offered]
    assert all(route.startswith("/checkpoint/") for route in surface.REFUSED_ROUTES.keys() - routes)
    for route in routes:
        body, word = surface.REFUSED_ROUTES[route]
        assert_refused(server.post(route, body), word)


def test_a_bad_value_in_a_control_message_is_named(server):
    for route, field, value in [
        ("/start_profile", "output_dir", str(server.model / "config.json/traces")),
        ("/start_profile", "activities", ["GPU"]),
        ("/start_profile", "activities", ["CPU", "RPD"]),
        ("/start_profile", "profile_by_stage", True),
        ("/start_profile", "profile_prefix", "no/folder"),
        ("/slow_down", "forward_sleep_time", 1e30),
    ]:
        assert_refused(server.post(route, {field: value}), field)


def test_a_refused_field_is_named(server):
    schemas = server.get("/openapi.json").json()["components"]["schemas"]
    for route, kind in (("/generate", "GenerateReqInput"), ("/encode", "EmbeddingReqInput")):
        fields = surface.REFUSED_FIELDS[route]
        for field in fields.keys() & schemas[kind]["properties"]:
            response = server.post(route, {"input_ids": [1, 2], field: fields[field]})
            assert_refused(response, f"{field} is not supported")
    batch = {"input_ids": [[1], [2]], "lora_path": [None, "adapter"]}
    assert_refused(server.post("/generate", batch), "lora_path is not supported")


JUNK = ["a", -1, 1.5, 2**70, None, [], ["a"], [None], [[], []], [1, 1], ["a"] * 3, {"a": 1}]


@pytest.mark.parametrize(
    ("route", "prompts"), [("/generate", "ab"), ("/generate", ["a", "b"]), ("/encode", "ab")]
)
def test_junk_in_any_field_never_ends_the_server(server, embedder, route, prompts):
    target, kind = (embedder, "Embedding") if route == "/encode" else (server, "Generate")
    schemas = target.get("/openapi.json").json()["components"]["schemas"]
    for field, value in itertools.product(schemas[f"{kind}ReqInput"]["properties"], JUNK):
        body = {"text": prompts, "sampling_params": {"max_new_tokens": 0}, field: value}
        response = target.post(route, body)
        assert response.status_code in (200, 400), (field, value, response.text)
    target.assert_idle()


@pytest.mark.slow  # sglang compiles the sampler
def test_sampling_with_a_seed(server, reference, rng):
    sampling = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": -5}
    completion = server.generate(random_prompt(rng, 9), 6, sampling_params=sampling)
    assert_matches(reference, [completion], FLOAT32)


ENGINE = """
import sys
import sglang

engine = sglang.Engine(model_path=sys.argv[1], device="cpu", max_total_tokens=384)
attach = engine.tokenizer_manager.attach_hicache_storage
for call in (
    lambda: engine.save_sharded_model(path=sys.argv[2], pattern=None, max_size=None),
    lambda: engine.release_memory_occupation(["kv"]),
    lambda: engine.loop.run_until_complete(attach(hicache_storage_backend="file")),
):
    try:
        call()
    except ValueError as error:
        print(error)
answer = engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 1, "top_k": 1})
print("next token", answer["output_ids"][-1], flush=True)
engine.shutdown()
"""


@pytest.mark.slow
def test_the_engine_is_guarded_too(model, reference, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", ENGINE, model, tmp_path],
        env={**os.environ, "SGLANG_DISABLED_MODEL_ARCHS": unused_models()},
        capture_output=True,
        text=True,
        timeout=420,
    )
    expected = f"next token {reference.distributions([1, 2, 3])[-1].argmax()}\n"
    for words in (
        "save_sharded_model is not",
        "'kv' is no tag",
        "storage backend cannot",
        expected,
    ):
        assert words in done.stdout, done.stdout + done.stderr
    assert not list(tmp_path.iterdir())

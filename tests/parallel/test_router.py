"""Two replicas behind the real `sglang-router`, by the commands of docs/deployment.md."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support import embeds, router
from support.checkpoints import write_checkpoint
from support.in_flight import Running
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    model, ((flags,), words) = write_checkpoint(folder / "model", 4), router.documented("--worker-")
    with contextlib.ExitStack() as running:
        flags += " --chunked-prefill-size 32"
        replicas = [Server(model, folder, flags, env=ADMIN) for _ in range(2)]
        for replica in replicas:
            running.callback(replica.stop)
        yield running.enter_context(router.Router(words, [r.wait() for r in replicas], folder))


@pytest.fixture
def reference(front):
    return Reference(front.model)


def running_on(replica):
    return sum(load["num_running_reqs"] for load in replica.get("/v1/loads").json()["loads"])


def test_a_prefix_goes_back_to_its_replica(front, reference):
    rng = random.Random(0)
    prefixes = [random_prompt(rng, 60) for _ in range(12)]
    before = [replica.metric("prompt_tokens_total") for replica in front.servers]
    first = front.generate_at_once(prefixes, 8)
    shares = [
        r.metric("prompt_tokens_total") - n for r, n in zip(front.servers, before, strict=True)
    ]
    assert min(shares) >= 60
    again = [front.generate(prefix + random_prompt(rng, 5), 4, -1) for prefix in prefixes]
    assert min(completion.meta["cached_tokens"] for completion in again) >= 60
    assert_matches(reference, first + again, FLOAT32)


def test_streams_batches_and_embeddings(front, reference):
    rng = random.Random(1)
    streamed = Running(front, random_prompt(rng, 9), 6).result()
    batch = front.generate_batch([random_prompt(rng, length) for length in (3, 40)], 6)
    assert_matches(reference, [streamed, *batch], FLOAT32)
    client = embeds.SoftClient(front)
    assert_matches(client.reference, [client.generate(random_prompt(rng, 9), 6)], FLOAT32)


def test_a_chat_is_answered_as_by_a_replica(front):
    messages = [{"role": "user", "content": "hello"}]
    body = {"model": "any", "messages": messages, "max_tokens": 6, "temperature": 0}
    routed, direct = (
        server.post("/v1/chat/completions", body).json() for server in (front, front.servers[0])
    )
    assert (routed["choices"], routed["usage"]) == (direct["choices"], direct["usage"])


def test_a_refusal_reaches_the_client(front):
    response = front.post("/generate", {"input_ids": [1] * 5000})
    assert response.status_code == 400 and "The prompt has 5000 tokens" in response.text


def test_the_loss_of_a_replica_under_load(front, reference):
    """This is the router's last test."""
    lost, kept = front.servers
    rng = random.Random(2)
    prompts = [random_prompt(rng, 40) for _ in range(16)]
    assert lost.post("/slow_down", {"forward_sleep_time": 0.3}).ok
    streams = [Running(front, random_prompt(rng, 9), 60)]
    while not running_on(lost):
        assert len(streams) < 20, "no stream has reached this replica"
        streams.append(Running(front, random_prompt(rng, 9), 60))
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(front.generate_at_once, prompts, 30)
        while running_on(lost) < len(streams) + 2:
            assert not load.done(), "the replica had no share of the load"
            time.sleep(0.05)
        lost.stop()
        completions = load.result()
    assert {len(completion.output) for completion in completions} == {30}
    completions += [front.generate([*prompt, 7], 4) for prompt in prompts]
    assert_matches(reference, completions, FLOAT32)

    # A stream that has begun is not sent again, and must not look as if it had ended.
    ended = []
    for stream in streams:
        with contextlib.suppress(requests.exceptions.ChunkedEncodingError):
            ended.append(stream.result())
    whole = [completion for completion in ended if completion.meta["finish_reason"]]
    assert len(whole) < len(streams)
    assert all(len(completion.output) == 60 for completion in whole)
    kept.assert_idle()

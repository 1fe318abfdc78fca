"""At the limits of the pool and the context, a request is served or refused, and never waits."""

import pytest

from support.checkpoints import write_checkpoint
from support.embeds import SoftClient
from support.host_cost import HostCost, scheduler_process
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.replies import events
from support.scenarios import END
from support.server import Completion, Server, generate_body

POOL = 192  # of a context of 2048
CHUNK_CACHE, TRUNCATE = "--disable-radix-cache", "--allow-auto-truncate"
SMALL_POOLS = {
    "page16-radix": "--page-size 16 --chunked-prefill-size -1",
    "page1-chunk-cache-truncating": f"{CHUNK_CACHE} {TRUNCATE} --chunked-prefill-size 64",
}
MORE_SMALL_POOLS = {
    "page1-radix": "--chunked-prefill-size 64",
    "page16-chunk-cache": f"--page-size 16 {CHUNK_CACHE} --chunked-prefill-size 64",
    "page16-radix-truncating": f"--page-size 16 {TRUNCATE} --chunked-prefill-size 64",
}
CONTEXT, LARGER_POOL = 384, 416


def ask(server, prompt, new_tokens, score_from=0, ignore_eos=True):
    body = generate_body(prompt, new_tokens, score_from)
    body["sampling_params"]["ignore_eos"] = ignore_eos
    return server.post("/generate", body)


@pytest.fixture(
    scope="class",
    params=[
        *SMALL_POOLS,
        *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_SMALL_POOLS),
    ],
)
def small_pool(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_checkpoint(folder / "model", 2)
    flags = f"--max-total-tokens {POOL} {(SMALL_POOLS | MORE_SMALL_POOLS)[request.param]}"
    with Server(model, folder, flags) as server:
        yield server, Reference(model)


class TestPoolSmallerThanContext:
    @pytest.mark.parametrize("ignore_eos", [True, False])
    def test_every_length_near_the_longest(self, small_pool, rng, ignore_eos):
        server, reference = small_pool
        longest, reach = server.longest_prompt, max(2 * server.info["page_size"], 8)
        assert POOL - reach <= longest < POOL
        completions, text = [], random_prompt(rng, 2000)
        for length in [*range(longest - reach, longest + reach + 1), 2000]:
            if length % 3 == 0:  # the others find most of their prompt in a radix cache
                text = random_prompt(rng, 2000)
            response = ask(server, text[:length], 2, min(length, longest) - 1, ignore_eos)
            if length <= longest or server.info["allow_auto_truncate"]:
                assert response.ok, response.text
                completions.append(Completion.parse(text[: min(length, longest)], response.json()))
                assert completions[-1].meta["prompt_tokens"] == min(length, longest)
            else:
                assert response.status_code == 400
                assert f"has {length} tokens" in response.text
                assert f"has {longest}." in response.text
        assert_matches(reference, completions, FLOAT32)
        server.assert_idle()

    def test_input_embeds_are_cut_like_tokens(self, small_pool, rng):
        client, prompt = SoftClient(small_pool[0]), random_prompt(rng, POOL + 5)
        response = client.send(client.embeds(prompt), 2)
        assert response.status_code == (200 if client.info["allow_auto_truncate"] else 400)
        if response.ok:
            completion = client.parse(prompt[: client.longest_prompt], response.json())
            assert_matches(client.reference, [completion], FLOAT32)

    def test_a_refusal_does_not_wait_for_the_scheduler(self, small_pool, rng):
        server, _ = small_pool
        if server.info["allow_auto_truncate"]:
            pytest.skip("this server cuts the prompt instead")
        scheduler = scheduler_process(server)
        scheduler.suspend()
        try:
            assert ask(server, random_prompt(rng, POOL), 1).status_code == 400
        finally:
            scheduler.resume()

    @pytest.mark.parametrize(
        ("new_tokens", "ignore_eos"), [(None, True), (None, False), (2 * POOL, True)]
    )
    def test_output_that_outgrows_the_pool_ends_with_length(
        self, small_pool, rng, new_tokens, ignore_eos
    ):
        server, reference = small_pool
        prompt = random_prompt(rng, POOL - 3 * 16)
        while not ignore_eos and END in server.generate(prompt, None).output:
            prompt = random_prompt(rng, len(prompt))
        response = ask(server, prompt, new_tokens, 0, ignore_eos)
        assert response.ok, response.text
        completion = Completion.parse(prompt, response.json())
        assert completion.meta["finish_reason"]["type"] == "length"
        assert POOL - server.info["page_size"] - 2 <= len(completion.ids) <= POOL
        assert_matches(reference, [completion], FLOAT32)
        server.assert_idle()

    def test_several_requests_that_each_need_the_whole_pool(self, small_pool, rng):
        server, reference = small_pool
        prompts = [random_prompt(rng, server.longest_prompt - spare) for spare in (0, 1, 15, 17)]
        completions = server.generate_at_once(prompts, None)
        assert {c.meta["finish_reason"]["type"] for c in completions} == {"length"}
        assert_matches(reference, completions, FLOAT32)
        server.assert_idle()


@pytest.fixture(scope="class")
def host_cost(tmp_path_factory):
    return HostCost(tmp_path_factory.mktemp("cost") / "site")


@pytest.fixture(scope="class")
def small_context(tmp_path_factory, host_cost):
    folder = tmp_path_factory.mktemp("context")
    model = write_checkpoint(folder / "model", 4, max_position_embeddings=CONTEXT)
    flags = f"--max-total-tokens {LARGER_POOL} --chunked-prefill-size -1"
    with Server(model, folder, flags, env=host_cost.env) as server:
        yield server, Reference(model)


class TestContextSmallerThanPool:
    def test_a_prompt_of_nine_tenths_of_the_pool_is_scored_from_its_start(self, small_context, rng):
        """Its rows reach far beyond the context length, which counts tokens."""
        server, reference = small_context
        length = -(-9 * LARGER_POOL // 10)
        assert length < CONTEXT < reference.streams * length
        completion = server.generate(random_prompt(rng, length), 4)
        assert len(completion.logprobs) == length - 1 + 4
        assert_matches(reference, [completion], FLOAT32)

    @pytest.mark.parametrize("total", [CONTEXT - 2, CONTEXT - 1, CONTEXT, CONTEXT + 1])
    def test_prompt_and_output_around_the_context_length(self, small_context, rng, total):
        server, reference = small_context
        prompt = random_prompt(rng, CONTEXT - 10)
        response = ask(server, prompt, total - len(prompt))
        if total > CONTEXT:
            assert response.status_code == 400 and f"{CONTEXT} tokens" in response.text
            return
        completion = Completion.parse(prompt, response.json())
        assert CONTEXT - 2 <= len(completion.ids) <= total  # stock sglang may keep two back
        assert completion.meta["finish_reason"]["type"] == "length"
        assert_matches(reference, [completion], FLOAT32)

    def test_prompts_around_the_context_length(self, small_context, rng):
        server, reference = small_context
        longest, text = server.longest_prompt, random_prompt(rng, 4 * CONTEXT)
        assert CONTEXT - 8 <= longest < CONTEXT
        assert_matches(reference, [server.generate(text[:longest], 1)], FLOAT32)
        for length in (*range(longest + 1, CONTEXT + 2), len(text)):
            response = ask(server, text[:length], 1)
            assert response.status_code == 400 and f"has {longest}." in response.text
        server.assert_idle()

    def test_256_requests_at_once(self, small_context, rng):
        server, reference = small_context
        prompts = [random_prompt(rng, 2 + index % 7) for index in range(256)]
        completions = server.generate_at_once(prompts, 3)
        assert {len(completion.output) for completion in completions} == {3}
        assert_matches(reference, completions, FLOAT32)
        server.assert_idle()

    def test_host_work_a_token_does_not_grow_with_the_prompt(self, small_context, host_cost, rng):
        server, _ = small_context
        host_cost.assert_flat(server, rng, usual_tokens=36)


@pytest.mark.slow
def test_an_unchunked_prompt_longer_than_one_forward_pass(tmp_path, rng):
    model = write_checkpoint(tmp_path / "model", 8)
    with Server(model, tmp_path, "--chunked-prefill-size -1 --max-total-tokens 1200") as server:
        chunk = server.info["chunked_prefill_size"]
        assert f"using --chunked-prefill-size {chunk} instead of -1" in server.log
        assert 0 < chunk < 1080
        completion = server.generate(random_prompt(rng, 1080), 2)
        assert len(completion.logprobs) == 1079 + 2
        assert_matches(Reference(model), [completion], FLOAT32)


@pytest.mark.short
def test_as_many_run_as_were_asked_for_when_prompts_span_chunks(tmp_path, rng):
    """The last request's first token comes before the first one's end."""
    model = write_checkpoint(tmp_path / "model", 2)
    with Server(model, tmp_path, "--max-running-requests 4 --chunked-prefill-size 32") as server:
        body = generate_body([random_prompt(rng, 45) for _ in range(4)], 40, -1)
        parts = events(server, "/generate", body)
    first_end = next(i for i, part in enumerate(parts) if part["meta_info"]["finish_reason"])
    assert {part["index"] for part in parts[:first_end]} == {0, 1, 2, 3}

"""A model with a sliding window agrees with the reference, and holds only its window's KV."""

import contextlib
import functools
import json
import random
import shutil

import pytest

from scale_seq.models.rules import pool_split
from support import drafts, mixing, parallel, scenarios, soak, speculation, windows
from support.checkpoints import write_checkpoint
from support.colocated import SAVER, Colocated
from support.commands import edit_config, scale_seq
from support.pairs import Pair
from support.parity import FLOAT32, assert_matches, gap, random_prompt
from support.reference import Reference
from support.server import ADMIN, Server
from support.sessions import Chat
from support.trainer import Trainer, assert_rejected
from support.windows import window

# The streams, the checkpoint's window, and the flags. No window is a multiple of n or of the page.
SETUPS = {
    "n3-last-layer": (3, window(22, max_window_layers=1), "--page-size 4"),
    "n4-every-layer": (4, window(41, max_window_layers=0), "--enable-mixed-chunk"),
    "n2-chunk-cache": (2, window(37, 1, 0, 1), "--disable-radix-cache --page-size 8"),
    "n8-within-a-token": (8, window(5, 1, 0), "--disable-overlap-schedule"),
    "n1-one-pool": (1, window(19, 1, 0), "--disable-hybrid-swa-memory --page-size 8"),
}
FLAGS = f"--chunked-prefill-size 32 {scenarios.SMALL_POOL} 448 {windows.TIGHT}"
MARKS = {
    "n3-last-layer": pytest.mark.short,
    "n8-within-a-token": pytest.mark.slow,
    "n1-one-pool": pytest.mark.slow,
}


def serving(*names):
    params = [pytest.param(name, marks=MARKS.get(name, ())) for name in names]
    return pytest.mark.parametrize("served", params, indirect=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each starts when it is first asked for, and stays."""

    def start(name):
        streams, fields, flags = SETUPS[name]
        folder = tmp_path_factory.mktemp(name)
        model = write_checkpoint(folder / "model", streams, **fields)
        server = Server(model, folder, f"{flags} {FLAGS}", env=windows.OFTEN | ADMIN)
        return running.enter_context(server), Reference(model)

    with contextlib.ExitStack() as running:
        yield functools.cache(start)


@pytest.fixture
def served(servers, request):
    return servers(request.param)


@serving(*SETUPS)
@pytest.mark.parametrize("scenario", windows.SCENARIOS)
def test_matches_the_reference(served, scenario):
    server, reference = served
    scenarios.check(scenario, server, reference, FLOAT32)


@serving(*SETUPS)
def test_the_comparison_sees_one_row_more(served):
    server, _ = served
    found = gap(windows.OneRowMore(server.model), windows.some_completions(server))
    assert found.largest > 100 * FLOAT32.largest


@serving("n4-every-layer")
def test_decoding_beside_a_long_prompt(served):
    mixing.check_decoding_beside_a_long_prompt(*served, FLOAT32)


@pytest.mark.slow
def test_idle_sessions_give_way_to_a_prompt_that_has_begun(tmp_path):
    """The window pool has room for the prompt's first chunk, and not for a window and a chunk."""
    model, rng = write_checkpoint(tmp_path / "model", 1, **window(65, 1, 0)), random.Random(0)
    flags = f"{windows.TIGHT} --chunked-prefill-size 16 --page-size 16 --disable-radix-cache"
    with Server(model, tmp_path, flags, env=windows.OFTEN) as server:
        chats = [Chat(server, streaming=True) for _ in range(windows.pool_tokens(server) // 16 - 6)]
        for chat in chats:
            chat.say(3, 2)
        completion = server.generate(random_prompt(rng, 200), 2)
        assert_matches(Reference(model), [completion, chats[0].say(3, 2)], FLOAT32)


@pytest.mark.slow
def test_the_smallest_pool_holds_any_lone_request(tmp_path):
    """With a window of many chunks, a request pins the most: its prefix ends in two long nodes."""
    model, rng = write_checkpoint(tmp_path / "model", 1, **window(97, 1, 0)), random.Random(0)
    flags = f"{windows.TIGHT} --chunked-prefill-size 8"
    with Server(model, tmp_path, flags, env=windows.OFTEN) as server:
        turns = [server.generate([1], 130)]
        for new_tokens in (90, 130, 1, 85, 120):
            prompt = turns[-1].ids + random_prompt(rng, 3)
            turns.append(server.generate(prompt, new_tokens, score_from=-1))
            assert turns[-1].meta["cached_tokens"] >= len(prompt) - 4
        assert not any(turn.meta["num_retractions"] for turn in turns)
        assert_matches(Reference(model), turns, FLOAT32)


@serving("n4-every-layer")
def test_short_soak(served):
    soak.short_soak(served[0], num_requests=200, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("first_layer", [1, 0])
def test_a_long_request_holds_less(tmp_path, first_layer):
    """With sglang's own pace of freeing. Run it with -rP for the figures."""
    fields = window(256, max_window_layers=first_layer, num_hidden_layers=4)
    model = write_checkpoint(tmp_path / "model", 2, **fields)
    with Server(model, tmp_path, "--chunked-prefill-size 256 --decode-log-interval 1") as server:
        completion = server.generate(random_prompt(random.Random(0), 1600), 400, score_from=-1)
        assert_matches(Reference(model), [completion], FLOAT32)
        full, windowed = map(max, zip(*windows.held_while_decoding(server.log), strict=True))
    share = (first_layer * full + (4 - first_layer) * windowed) / (4 * full)
    print(f"{full} tokens, at most {windowed} of them in the window pool: {share:.0%} of the KV")
    assert full >= 1999
    assert windowed <= pool_split.PoolSplit(0, 0, reach=128, page_size=1, chunk=256).most_held


@serving("n3-last-layer")
def test_verify_knows_the_window(served, tmp_path):
    def verify(model, *flags, code=0):
        arguments = ("verify", model, "--url", served[0].url, "--json", *flags)
        return json.loads(scale_seq(*arguments, code=code).stdout)

    report = verify(served[0].model)
    assert (report["verdict"], report["notes"]) == ("match", [])
    assert "fits the sliding window" in verify(served[0].model, "--tokens", 8)["notes"][-1]
    other = shutil.copytree(served[0].model, tmp_path / "other")
    edit_config(other, sliding_window=23)
    assert verify(other, code=1)["verdict"] == "mismatch"


@serving("n3-last-layer")
@pytest.mark.parametrize(
    "change", [{"sliding_window": 23}, {"max_window_layers": 0}, {"use_sliding_window": False}]
)
def test_an_update_keeps_the_window(served, tmp_path, change):
    trainer = Trainer(served[0], tmp_path, FLOAT32)
    response = trainer.from_path(trainer.save(trainer.tensors(1), **change))
    assert_rejected(response, "the server runs with a window of 22 rows in layers [1]")


@pytest.mark.slow
class TestWithOtherFeatures:
    FIELDS = window(22, 1, 0, 1)

    def check(self, server, has_pool):
        assert_matches(Reference(server.model), windows.some_completions(server), FLOAT32)
        assert bool(windows.pool_tokens(server)) == has_pool
        assert ("has left the window is not supported" in server.log) != bool(
            windows.pool_tokens(server)
        )

    @pytest.mark.parametrize(("flag", "has_pool"), [("--tp-size", True), ("--pp-size", False)])
    def test_two_ranks(self, tmp_path, flag, has_pool):
        model = write_checkpoint(tmp_path / "model", 3, **self.FIELDS)
        env = windows.OFTEN | parallel.cpu_ranks(2 if has_pool else 1, num_ranks=2)
        with Server(model, tmp_path, f"{FLAGS} {flag} 2", env=env) as server:
            self.check(server, has_pool)

    def test_speculation(self, tmp_path):
        model = drafts.write_target(tmp_path / "model", 3, **self.FIELDS)
        flags = f"{drafts.prepare('STANDALONE', tmp_path / 'draft')} --page-size 4"
        with Server(model, tmp_path, flags, env=speculation.ALWAYS) as server:
            speculation.check_every_accepted_length(server, Reference(model), FLOAT32)
            self.check(server, has_pool=False)

    def test_disaggregation(self, pair_servers, tmp_path):
        model = write_checkpoint(tmp_path / "model", 3, **self.FIELDS)
        flags = "--page-size 4 --chunked-prefill-size 32"
        pair = Pair(pair_servers.prefill(model, flags), pair_servers.decode(model, flags))
        prompts = [list(range(length)) for length in (3, 70)]
        assert_matches(Reference(model), [pair.generate(ids, 25) for ids in prompts], FLOAT32)

    def test_a_trainer_gets_both_pools(self, tmp_path):
        model = write_checkpoint(tmp_path / "model", 3, **self.FIELDS)
        with Server(model, tmp_path, SAVER, env=ADMIN) as server:
            trainer = Colocated(server, tmp_path, FLOAT32)
            trainer.verl_step(trainer.tensors(2))
            trainer.assert_answers(trainer.tensors(2))
            before = trainer.resident_bytes()
            trainer.release("kv_cache")
            layer_slots = server.pool_tokens + 2 * windows.pool_tokens(server)
            slot_bytes = 3 * 2 * 2 * 128 * 4  # rows, K and V, heads, head, float32
            assert before - trainer.resident_bytes() > 0.95 * layer_slots * slot_bytes

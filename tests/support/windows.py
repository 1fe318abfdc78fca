"""Checkpoints with a sliding window, and scenarios for a window pool far below the other."""

import random
import re

from support import scenarios
from support.parity import random_prompt
from support.reference import Reference
from support.sessions import close_session, open_session, turn

# The smallest window pool that the server takes, and KV freed often enough for short requests.
TIGHT = "--swa-full-tokens-ratio 0.01 --decode-log-interval 1 --enable-streaming-session"
OFTEN = {"SGLANG_SWA_EVICTION_INTERVAL": "8", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1"}


def window(rows, *layers, **others):
    """Config fields. `layers` has 1 for each layer with the window, and 0 for each without."""
    kinds = ["sliding_attention" if each else "full_attention" for each in layers]
    named = {"layer_types": kinds, "num_hidden_layers": len(kinds)} if layers else {}
    return {"use_sliding_window": True, "sliding_window": rows, **named, **others}


class OneRowMore(Reference):
    """A fault: the window is one row too long."""

    def __init__(self, folder):
        super().__init__(folder)
        self.model.config.sliding_window += 1


def pool_tokens(server):
    """Of the window pool, or None if the server has none."""
    found = re.search(r"in a window pool of (\d+) tokens", server.log)
    return found and int(found[1])


def held_while_decoding(log):
    """The tokens in the full pool and in the window pool, at each decode step."""
    steps = re.findall(r"Decode batch.*#full token: (\d+).*#(?:swa|window_\d+) token: (\d+)", log)
    return [(int(full), int(windowed)) for full, windowed in steps]


def longer_than_the_window_pool(server, rng):
    if server.info["disable_hybrid_swa_memory"]:
        return [server.generate(random_prompt(rng, server.pool_tokens // 2), 70)]
    pool, logged = pool_tokens(server), len(server.log)
    completion = server.generate(random_prompt(rng, pool + 37), 70)
    assert not completion.meta["num_retractions"]
    held = held_while_decoding(server.log[logged:])
    assert max(full for full, _ in held) >= len(completion.ids) - 2
    assert 0 < max(windowed for _, windowed in held) < pool
    return [completion]


def reuse(server, rng):
    """A prefix is reused where its last window is still there, and computed again where not."""
    page = server.info["page_size"]
    shared = random_prompt(rng, 150)
    first = server.generate(shared, 30)
    sequel = server.generate(first.ids + random_prompt(rng, 9), 5, score_from=179)
    branches = [shared[:end] + random_prompt(rng, 7) for end in (149, 100, 100, 11)]
    branched = [server.generate(ids, 4, score_from=len(ids) - 7) for ids in branches]
    if not server.info["disable_radix_cache"]:
        assert sequel.meta["cached_tokens"] == 179 // page * page
        assert branched[2].meta["cached_tokens"] == 100 // page * page
    return [first, sequel, *branched]


def retraction(server, rng):
    """Short prompts are admitted together, and their outputs outgrow one pool or the other."""
    prompts = [random_prompt(rng, 3 + i) for i in range(16)]
    sampling = {"max_new_tokens": server.pool_tokens // 10, "temperature": 0}
    completions = server.generate_at_once(prompts, 0, sampling_params=sampling)
    assert any(c.meta["num_retractions"] for c in completions)
    return completions


def long_turns(server, rng):
    """A streaming session's KV never enters the tree, which would otherwise free it."""
    session, turns = open_session(server, streaming=True), []
    for length in (5, server.pool_tokens * 5 // 8, 1, 40):
        history = turns[-1].ids if turns else []
        turns.append(turn(server, history, random_prompt(rng, length), 12, id=session))
    assert turns[-1].meta["cached_tokens"] >= len(turns[-2].ids) - 1
    close_session(server, session)
    return turns


SCENARIOS = [
    scenarios.alone,
    scenarios.batch,
    scenarios.chunks,
    scenarios.more_than_the_pool_holds,
    longer_than_the_window_pool,
    reuse,
    retraction,
    long_turns,
]


def some_completions(server):
    rng = random.Random("windows")
    return server.generate_batch([random_prompt(rng, length) for length in (3, 45, 70)], 25)

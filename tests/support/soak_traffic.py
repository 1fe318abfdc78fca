"""The soak's traffic: a seeded mix of conversations, sized to a server's pages, chunks and pool."""

import random
from dataclasses import dataclass, field

from support.checkpoints import BYTE_TOKENS
from support.parity import random_prompt

# How a client treats its request, and how often.
MANNERS = {
    "wait": 58,
    "stream": 26,
    "abort": 4,  # at any moment: queued, between chunks or decoding
    "abort stream": 4,
    "hang up": 4,
    "hang up stream": 4,
}
SQUEEZE_REQUESTS = 10


@dataclass
class Turn:
    """A request. Its prompt is all of the conversation so far, and then `text`."""

    text: list
    new_tokens: int
    manner: str = "wait"
    scored_share: float = 0.0  # of the prompt, from its end. Only the rest can be reused.
    stop_ids: list = field(default_factory=list)  # without any, end-of-sequence is ignored
    patience: float = 0.0  # before an abort or a hang-up, as a share of a usual request's time
    flushes: bool = False  # first asks for a flush, which a busy server must decline
    scored: bool = True  # without log-probabilities, only the choice of tokens can be judged


class Traffic:
    def __init__(self, seed, *, page, chunk, pool, unscored_share=0):
        self.rng = random.Random(seed)
        self.page, self.pool, self.unscored_share = page, pool, unscored_share
        self.longest_text = pool // 4
        self.page_edges = self._edges(page, 2 * page, 3 * page)
        self.chunk_edges = self._edges(chunk, chunk + page, 2 * chunk) or self.page_edges

    def rounds(self, num_requests, round_requests):
        """Lists of conversations. The server falls idle after each."""
        for index, start in enumerate(range(0, num_requests, round_requests)):
            yield self._round(min(round_requests, num_requests - start), squeeze=index % 3 == 0)

    def _edges(self, *edges):
        lengths = {edge + step for edge in edges for step in (-1, 0, 1)}
        return sorted(length for length in lengths if 0 < length <= self.longest_text)

    def _round(self, num_requests, squeeze):
        rng = self.rng
        trunk = random_prompt(rng, self.page + rng.randrange(self.page + 1))
        prefixes = [trunk + random_prompt(rng, rng.choice(self.page_edges)) for _ in range(3)]
        conversations = self._squeeze()[:num_requests] if squeeze else []
        left = num_requests - len(conversations)
        while left:
            conversations.append(self._conversation(prefixes)[:left])
            left -= len(conversations[-1])
        turns = [turn for conversation in conversations for turn in conversation]
        for turn in rng.sample(turns, int(self.unscored_share * len(turns))):
            turn.scored = False
        return conversations

    def _squeeze(self):
        """Short prompts that are all admitted, and whose output the pool then cannot hold."""
        prompts = [random_prompt(self.rng, self.pool // 20 + i) for i in range(SQUEEZE_REQUESTS)]
        return [
            [Turn(prompt, self.pool // 8, self.rng.choice(["wait", "stream"]), 1.0, [BYTE_TOKENS])]
            for prompt in prompts
        ]

    def _conversation(self, prefixes):
        rng = self.rng
        kind = rng.choices(["shared", "page edge", "chunk edge", "short"], [9, 5, 3, 3])[0]
        if kind == "shared":
            prefix = rng.choice(prefixes)
            prefix = prefix[: rng.choice([len(prefix), rng.randint(1, len(prefix))])]
            first = self._turn(prefix + random_prompt(rng, rng.randrange(6)), [0, 0, 0, 0.3, 1])
        else:
            lengths = {"page edge": self.page_edges, "chunk edge": self.chunk_edges}
            length = rng.choice(lengths.get(kind, range(1, 12)))
            first = self._turn(random_prompt(rng, length), [0, 0.5, 1, 1])
        if first.manner in ("wait", "stream") and rng.random() < 0.2:  # reuses decoded slots
            return [first, self._turn(random_prompt(rng, rng.randrange(6)), [0])]
        return [first]

    def _turn(self, text, scored_shares):
        rng = self.rng
        manner = rng.choices(list(MANNERS), list(MANNERS.values()))[0]
        turn = Turn(text, self.pool // 16, manner, rng.choice(scored_shares))
        turn.flushes = rng.random() < 0.03
        if manner not in ("wait", "stream"):
            turn.patience = rng.random()
            return turn
        to_page_edge = -len(text) % self.page + rng.randrange(3)
        turn.new_tokens = max(1, rng.choice([rng.randint(1, 4), rng.randint(5, 20), to_page_edge]))
        if rng.random() < 0.3:
            turn.stop_ids = rng.sample(range(BYTE_TOKENS), 30)
        return turn

"""The soak's traffic: a seeded mix of conversations, sized to a server's pages, chunks and pool."""

import random
from collections import Counter, defaultdict

from packaging.version import Version

from support.checkpoints import BYTE_TOKENS, VOCAB_SIZE
from support.parity import random_prompt
from support.soak import refusals
from support.soak.grammars import GRAMMARS, PRINTABLE
from support.soak.turns import Conversation, Turn

# Decks, as cards and their numbers. A short run sees every card, which chance would not promise.
KINDS = {"shared": 9, "edge": 5, "short": 4, "echo": 3, "refused": 2, "plain": 1, "streaming": 1}
KINDS["embeddings"] = 2
# An abort or a hang-up comes at any moment: queued, between chunks or decoding.
MANNERS = {
    "wait": 14,
    "stream": 6,
    "abort": 1,
    "abort stream": 1,
    "hang up": 1,
    "hang up stream": 1,
}
SESSION_STEPS = {"next": 4, "overlap": 2, "abort": 1, "abort stream": 1, "refused": 1, "branch": 1}
ENDINGS = {"length": 8, "stop": 3, "grammar": 3, "zero": 2}
STATES = {False: 9, True: 2, "last": 1}
PENALTIES = {"frequency_penalty": 0.6, "presence_penalty": -1.5, "repetition_penalty": 1.2}
SQUEEZE_REQUESTS = 8
RIDER_TOKENS = 5


class Traffic:
    def __init__(self, seed, info, adapters=()):
        self.rng, self.info, self.hands = random.Random(seed), info, defaultdict(list)
        self.page, self.pool = info["page_size"], info["max_total_num_tokens"]
        self.longest_prompt = info["max_req_input_len"] - 1
        self.longest_text = self.pool // 4
        page, chunk = self.page, info["chunked_prefill_size"]
        self.page_edges = self._edges(page, 2 * page, 3 * page)
        self.edges = self.page_edges + self._edges(chunk, chunk + page, 2 * chunk)
        self.scored, self.adapters = True, [None, *adapters]
        takes_last = Version(info["version"]) < Version("0.5.22")  # later schemas lack it
        self.states = STATES if takes_last else {False: 9, True: 3}
        self.carrier_tokens = min(3 * chunk * info["pp_size"], self.longest_prompt - 4 * page - 16)
        self.has_states = info["enable_return_hidden_states"] and info["pp_size"] == 1
        self.has_riders = info["enable_mixed_chunk"] and self.carrier_tokens >= 2 * chunk
        self.replica = 0 if info["dp_size"] > 1 else None  # for turns that must meet

    def waves(self, num_requests, wave_requests):
        """Lists of conversations. The server falls idle after each."""
        for index, start in enumerate(range(0, num_requests, wave_requests)):
            # sglang mixes chunks only while no running request asks for log-probabilities.
            self.scored = not (self.info["enable_mixed_chunk"] and index % 2)
            yield self._wave(index, min(wave_requests, num_requests - start))

    def stored(self, tokens=9):
        """A turn whose pages outlast a flush."""
        return Conversation(
            [Turn(random_prompt(self.rng, 2 * self.page + tokens), 3, replica=self.replica)]
        )

    def evicting(self):
        text = random_prompt(self.rng, self.longest_prompt - 1)
        return Conversation([Turn(text, 1, replica=self.replica)])

    def riders(self):
        """Two turns: the first decodes while the last is prefilled."""
        lengths = (self.rng.randint(1, 4), self.carrier_tokens)
        return [
            Turn(
                random_prompt(self.rng, length),
                new_tokens,
                scored=False,
                states=self.has_states,
                replica=self.replica,
            )
            for length, new_tokens in zip(lengths, (RIDER_TOKENS, 1), strict=True)
        ]

    def _deal(self, deck):
        hand = self.hands[tuple(deck)]
        if not hand:
            hand += Counter(deck).elements()
            self.rng.shuffle(hand)
        return hand.pop()

    def _edges(self, *edges):
        lengths = {edge + step for edge in edges for step in (-1, 0, 1)}
        return sorted(length for length in lengths if 0 < length <= self.longest_text)

    def _wave(self, index, num_requests):
        rng = self.rng
        trunk = random_prompt(rng, max(self.page, 8) + rng.randrange(self.page + 1))
        prefixes = [trunk + random_prompt(rng, rng.choice(self.page_edges)) for _ in range(3)]
        prefixes = [prefix[: self.longest_text] for prefix in prefixes]
        if self.info["hicache_storage_backend"]:  # by now, only the files hold this one
            prefixes[0] = vars(self).setdefault("lasting_prefix", prefixes[0])
        conversations = self.squeeze()[:num_requests] if index % 3 == 0 else []
        left = num_requests - len(conversations)
        if index % 3 == 1:
            left -= 1
        while left:
            conversations.append(self._conversation(prefixes))
            del conversations[-1].turns[left:]
            left -= len(conversations[-1].turns)
        if index % 3 == 1:
            conversations.insert(rng.randint(0, len(conversations)), self._longest())
        for conversation in conversations if len(self.adapters) > 1 else ():
            self._give_adapters(conversation.turns)
        return conversations

    def _give_adapters(self, turns):
        """Most turns keep that of the turn before."""
        for before, turn in zip([None, *turns], turns, strict=False):
            keeps = before and self.rng.random() < 0.8
            turn.adapter = before.adapter if keeps else self._deal(self.adapters)

    def squeeze(self):
        """Short prompts that are all admitted, and whose output the pool then cannot hold."""
        turns = [self._turn(self.pool // 9 + i, [0, 1], "wait") for i in range(SQUEEZE_REQUESTS)]
        for turn in turns:
            turn.new_tokens, turn.stop_ids, turn.grammar = self.pool // 10, [BYTE_TOKENS], None
        return [Conversation([turn]) for turn in turns]

    def _longest(self):
        """It needs the whole pool, so everything else must make way for it."""
        text = random_prompt(self.rng, self.longest_prompt - self.rng.randrange(3))
        return Conversation([Turn(text, 1, scored=self.scored, scored_share=0.1)])

    def _conversation(self, prefixes):
        rng, kind = self.rng, self._deal(KINDS)
        if kind in ("plain", "streaming"):
            return self._session(kind if self.info["enable_streaming_session"] else "plain")
        if kind == "refused":
            return Conversation([self._mistaken(refusals.OUTSIDE_SESSIONS)])
        if kind == "echo" and self.scored:
            return Conversation([self._echo()])
        if kind == "embeddings":
            return Conversation([self._embedded(prefixes)])
        if kind == "shared":
            prefix = rng.choice(prefixes)
            first = self._turn(rng.randrange(6), [0, 0, 0, 0.3, 1])
            first.text = (
                prefix[: rng.choice([len(prefix), rng.randint(1, len(prefix))])] + first.text
            )
        else:
            length = rng.choice(self.edges if kind == "edge" else range(1, 12))
            first = self._turn(length, [0, 0.5, 1, 1])
        if first.manner == "wait" and self._deal(range(12)) == 0:
            first.num_samples = 2
        if first.manner in ("wait", "stream") and rng.random() < 0.2:  # reuses decoded slots
            return Conversation([first, self._turn(rng.randrange(6), [0])])
        return Conversation([first])

    def _session(self, kind):
        rng = self.rng
        first_length = rng.choice([rng.randint(1, 12), rng.choice(self.edges)])
        turns = [self._turn(min(first_length, self.pool // 7), [0, 1], "wait")]
        for _ in range(3):
            step = self._deal(SESSION_STEPS)
            if step == "refused":
                turns.append(self._mistaken(refusals.IN_SESSIONS[kind]))
                continue
            manner = step if step.startswith("abort") else rng.choice(["wait", "stream"])
            for place in range(rng.randint(2, 3) if step == "overlap" else 1):
                turns.append(self._turn(rng.randint(1, 5), [0, 0, 0, 0.2, 1], manner))
                turns[-1].overlaps = place > 0
            if step == "branch" and kind == "plain":
                turns[-1].drops_output = rng.random() < 0.5
                turns[-1].kept_share = rng.choice([1, rng.random()])
        last_manner = rng.choice(["wait", "wait", "wait", "hang up", "hang up stream"])
        turns.append(self._turn(rng.randint(1, 5), [0], last_manner))
        for turn in turns:  # so that the history stays within a third of the pool or so
            turn.new_tokens = min(turn.new_tokens, self.pool // 32)
            turn.keeps_history = kind == "streaming"
        return Conversation(turns, kind)

    def _embedded(self, prefixes):
        """Few lengths and few prompts, so that equal ids meet with equal and with other numbers."""
        length = self.rng.choice([self.page + 2, min(self.info["chunked_prefill_size"] + 3, 67)])
        text = (self.rng.choice(prefixes)[::-1] * length)[: min(length, self.longest_text)]
        turn = self._turn(len(text), [0, 0, 0, 1])
        turn.text = [VOCAB_SIZE + token for token in text]
        turn.soft_streams = self.info["scale_seq_streams"]
        return turn

    def _mistaken(self, mistakes):
        manner = self.rng.choice(["wait", "wait", "stream"])
        text = random_prompt(self.rng, 3)
        return Turn(text, 2, manner, scored=self.scored, mistake=self._deal(mistakes))

    def _echo(self):
        rng = self.rng
        text = rng.choices(PRINTABLE, k=rng.choice([rng.randint(1, 12), rng.choice(self.edges)]))
        new_tokens, manner = self._deal([0, 1, 3]), rng.choice(["wait", "wait", "stream"])
        return Turn(text, new_tokens, manner, scored_share=1, num_top=rng.randrange(2), echo=True)

    def _turn(self, length, scored_shares, manner=None):
        rng = self.rng
        turn = Turn(random_prompt(rng, length), self.pool // 16, manner or self._deal(MANNERS))
        turn.flushes = rng.random() < 0.03
        turn.scored = self.scored and rng.random() < 0.9
        turn.scored_share = rng.choice(scored_shares)
        if self.has_states:
            turn.states = self._deal(self.states) or (not self.scored and rng.random() < 0.3)
        if turn.manner in ("wait", "stream"):
            to_page_edge = -length % self.page + rng.randrange(3)
            lengths = [rng.randint(1, 3), rng.randint(2, 5), rng.randint(4, 10), to_page_edge]
            turn.new_tokens = max(1, rng.choice(lengths))
        else:
            turn.patience = rng.choice([0, rng.random(), rng.random()])
        ending = self._deal(ENDINGS)
        if ending == "zero":
            turn.new_tokens = 0
        elif ending == "stop":
            turn.stop_ids = rng.sample(range(BYTE_TOKENS), 60)
        elif ending == "grammar":
            turn.grammar = self._deal(GRAMMARS)
            turn.new_tokens = rng.choice([turn.new_tokens, 10])
        if self._deal(range(5)) == 0:
            turn.penalties = dict(rng.sample(list(PENALTIES.items()), rng.randint(1, 3)))
        if turn.scored:
            turn.sampled = rng.random() < 0.15
        if turn.scored and not turn.grammar:  # JSON has no number for a forbidden token's score
            turn.num_top = rng.choice([0, 0, 0, 0, 1, 3])
            turn.asked_ids = rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 0, 0, 0, 2]))
        return turn

"""What the soak's users mean to do, and the bodies that ask for it."""

import uuid
from dataclasses import dataclass, field

from support.checkpoints import VOCAB_SIZE
from support.embeds import soft_tables
from support.soak.grammars import Grammar, spell


@dataclass
class Turn:
    """A request. Its prompt is all of the conversation so far, and then `text`."""

    text: list
    new_tokens: int
    manner: str = "wait"
    patience: float = 0.0  # before an abort or a hang-up, as a share of a usual request's time
    scored: bool = True  # without log-probabilities, only the choice of tokens can be judged
    scored_share: float = 0.0  # of the prompt, from its end. Only the rest can be reused.
    num_top: int = 0
    asked_ids: list = field(default_factory=list)  # to be scored at each position
    states: bool | str = False  # as `return_hidden_states`
    stop_ids: list = field(default_factory=list)
    grammar: Grammar | None = None
    sampled: bool = False  # at temperature 1, which leaves the log-probabilities as they are
    penalties: dict = field(default_factory=dict)
    num_samples: int = 1
    echo: bool = False  # through /v1/completions
    adapter: str | None = None
    replica: int | None = None
    mistake: str = ""  # for which it must be refused
    flushes: bool = False  # first asks for a flush, which a busy server must decline
    overlaps: bool = False  # in a session: is sent together with the turn before it
    keeps_history: bool = False  # is in a streaming session
    kept_share: float = 1.0  # in a plain session: of the history
    drops_output: bool = False  # in a plain session: of the turn before
    soft_streams: int = 0  # n, if `text` is soft tokens, which are sent as `input_embeds`

    @property
    def streams(self):
        return self.manner.endswith("stream")

    @property
    def ignores_end(self):
        return not (self.stop_ids or self.grammar)

    def score_from(self, num_prompt):
        """The position before the first that is scored."""
        return min(int(num_prompt * (1 - self.scored_share)), num_prompt - 1)

    def sampling(self):
        sampling = {"temperature": int(self.sampled), "ignore_eos": self.ignores_end}
        if self.stop_ids:
            sampling["stop_token_ids"] = self.stop_ids
        if self.grammar:
            sampling[self.grammar.field] = self.grammar.source
        return sampling | self.penalties

    def generate_body(self, prompt, session=None):
        """With the parameters of a session, only the turn's own text is sent."""
        sampling = self.sampling() | {"max_new_tokens": self.new_tokens}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": self.streams}
        if session:
            body |= {"input_ids": self.text, "session_params": session}
        if self.soft_streams:
            rows = soft_tables(self.soft_streams)[:, [token - VOCAB_SIZE for token in prompt]]
            body |= {"input_ids": None, "input_embeds": rows.transpose(0, 1).flatten(1).tolist()}
        if self.num_samples > 1:
            sampling["n"] = self.num_samples
        else:
            body["rid"] = uuid.uuid4().hex
        if self.scored:
            start = self.score_from(len(prompt)) if self.scored_share else -1
            body |= {"return_logprob": True, "logprob_start_len": start}
            body |= {"top_logprobs_num": self.num_top, "token_ids_logprob": self.asked_ids or None}
        if self.states:
            body["return_hidden_states"] = self.states
        if self.replica is not None:
            body["routed_dp_rank"] = self.replica
        if self.adapter:
            body["lora_path"] = self.adapter
        return body

    def echo_body(self):
        return {
            "model": f"soak:{self.adapter}" if self.adapter else "soak",
            "prompt": spell(self.text),
            "max_tokens": self.new_tokens,
            "echo": True,
            "logprobs": self.num_top,
            "return_token_ids": True,
            "stream": self.streams,
            **self.sampling(),
        }


def batch_body(turns):
    """One request for several turns, which may differ only in their text and sampling."""
    bodies = [turn.generate_body(turn.text) for turn in turns]
    own = ("input_ids", "sampling_params", "rid")
    return bodies[0] | {name: [body[name] for body in bodies] for name in own}


@dataclass
class Conversation:
    turns: list
    session: str = ""  # "plain", "streaming", or none: each request then sends the whole history

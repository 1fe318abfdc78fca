"""Reads a reply into what the reference can judge, and checks that it has all that was asked."""

import json
from dataclasses import dataclass, field

import torch

from support.checkpoints import SHAPE
from support.embeds import PLACEHOLDER
from support.scenarios import END
from support.soak.exchange import Exchange
from support.soak.grammars import spell
from support.soak.report import Fault
from support.soak.turns import Turn


@dataclass
class Answer:
    """A position is that of the token being scored, in the prompt and output together."""

    turn: Turn
    exchange: Exchange
    prompt: list
    output: list
    finish: str
    meta: dict = field(default_factory=dict)
    scores: list = field(default_factory=list)  # (position, token, log-probability)
    ranks: list = field(default_factory=list)  # (position, rank from 0, log-probability)
    states: torch.Tensor | None = None  # of the last tokens that the model read

    @property
    def ids(self):
        return self.prompt + self.output

    @property
    def num_read(self):
        """The last token of an output never passes through the model."""
        return len(self.prompt) + max(len(self.output) - 1, 0)

    def expect(self, what, found, wanted):
        if found != wanted:
            raise Fault(f"wrong {what}", self.exchange, detail=f"{found} instead of {wanted}")


def read_generated(turn, exchange, prompt, reply):
    meta = reply["meta_info"]
    output, finish = reply.get("output_ids") or [], meta["finish_reason"]["type"]
    answer = Answer(turn, exchange, prompt, output, finish, meta)
    if finish == "abort":  # it may stop anywhere, but what it has must be right
        entries = meta.get("output_token_logprobs") or []
        answer.scores = [(len(prompt) + i, e[1], e[0]) for i, e in enumerate(entries)]
        answer.output = [entry[1] for entry in entries] or output
        return answer
    answer.expect("number of prompt tokens", meta["prompt_tokens"], len(prompt))
    answer.expect("number of output tokens", meta["completion_tokens"], len(output))
    _check_ending(answer)
    for part in map(json.loads, exchange.parts if turn.streams else ()):
        for name, whole in (("text", reply["text"]), ("output_ids", output)):
            sent = part.get(name) or whole[:0]
            answer.expect(f"streamed {name}", sent, whole[: len(sent)])
    if turn.grammar or not output:
        answer.expect("text", reply["text"], spell(token for token in output if token != END))
    if turn.scored:
        _read_scores(answer)
    if turn.states:
        _read_states(answer)
    return answer


def read_echo(turn, exchange):
    choices = [choice for part in exchange.parts for choice in json.loads(part)["choices"]]
    output = [token for choice in choices for token in choice.get("token_ids") or []]
    answer = Answer(turn, exchange, turn.text, output, choices[-1]["finish_reason"])
    if answer.finish == "abort":
        return answer
    _check_ending(answer)
    text = "".join(choice["text"] for choice in choices)
    answer.expect("echo", text[: len(turn.text)] if output else text, spell(turn.text))
    scores, tops = (
        [entry for choice in choices for entry in (choice["logprobs"] or {}).get(name) or []]
        for name in ("token_logprobs", "top_logprobs")
    )
    answer.expect("number of echoed scores", len(scores), len(answer.ids))
    answer.scores = list(zip(range(len(scores)), answer.ids, scores, strict=True))[1:]
    if turn.num_top:
        answer.expect("number of echoed alternatives", len(tops), len(answer.ids))
        answer.ranks = [(place, 0, max(top.values())) for place, top in enumerate(tops) if place]
    return answer


def _check_ending(answer):
    turn, output = answer.turn, answer.output
    stops = set() if turn.ignores_end else {END, *turn.stop_ids}
    length = next((i + 1 for i, token in enumerate(output) if token in stops), turn.new_tokens)
    answer.expect("length of output", len(output), min(length, turn.new_tokens))
    stopped = bool(output) and output[-1] in stops
    if not (stopped and len(output) == turn.new_tokens):  # then both reasons are true
        answer.expect("reason to finish", answer.finish, "stop" if stopped else "length")


def _read_scores(answer):
    turn, meta = answer.turn, answer.meta
    first = turn.score_from(len(answer.prompt)) + 1

    def by_position(name, num_outputs):
        inputs = (meta.get(f"input_{name}") or [])[1:]  # the first has no score
        outputs = meta.get(f"output_{name}") or []
        wanted = (len(answer.prompt) - first, num_outputs)
        answer.expect(f"number of {name}", (len(inputs), len(outputs)), wanted)
        return enumerate(inputs + outputs, first)

    answer.scores = [
        (place, e[1], e[0]) for place, e in by_position("token_logprobs", len(answer.output))
    ]
    shown = [PLACEHOLDER] * len(answer.prompt) + answer.output if turn.soft_streams else answer.ids
    answer.expect("scored tokens", [score[1] for score in answer.scores], shown[first:])
    for place, entries in by_position("top_logprobs", len(answer.output)) if turn.num_top else ():
        answer.expect("number of alternatives", len({e[1] for e in entries or ()}), turn.num_top)
        answer.scores += [(place, e[1], e[0]) for e in entries]
        answer.ranks += [(place, rank, e[0]) for rank, e in enumerate(entries)]
    num_asked = max(len(answer.output), 1)  # with no output too, which is how /v1/score works
    for place, entries in by_position("token_ids_logprobs", num_asked) if turn.asked_ids else ():
        answer.expect("ids scored on request", [e[1] for e in entries or ()], turn.asked_ids)
        answer.scores += [(place, e[1], e[0]) for e in entries]


def _read_states(answer):
    parts, last = answer.meta.get("hidden_states") or [], answer.turn.states == "last"
    width = SHAPE["hidden_size"]
    parts = [torch.tensor(part).view(-1, width) for part in ([parts] if last else parts)]
    answer.states = torch.cat([torch.empty(0, width), *parts])
    # Only a streaming session reuses a prefix here, and it has sent those states before.
    num_reused = answer.meta["cached_tokens"] if answer.turn.keeps_history else 0
    wanted = 1 if last else answer.num_read - num_reused
    answer.expect("number of hidden states", len(answer.states), wanted)

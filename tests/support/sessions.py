"""Sessions, in which a request sends only what is new."""

import random

from support.in_flight import Running
from support.parity import FLOAT32, assert_matches, random_prompt
from support.reference import Reference
from support.server import Completion, generate_body


def open_session(server, **options):
    response = server.post("/open_session", {"capacity_of_str_len": 1000, **options})
    assert response.ok, response.text
    return response.json()


def close_session(server, session):
    response = server.post("/close_session", {"session_id": session})
    assert response.ok, response.text


def turn(server, history, new_ids, new_tokens=5, fields=None, **session):
    """The prompt of the completion is all that the model should have seen."""
    body = generate_body(new_ids, new_tokens, -1, session_params=session) | (fields or {})
    response = server.post("/generate", body)
    assert response.ok, response.text
    completion = Completion.parse(history + new_ids, response.json())
    assert completion.meta["prompt_tokens"] == len(completion.prompt)
    return completion


def refusal(server, new_ids, sampling=None, fields=None, **session):
    """The text of a turn's HTTP 400."""
    body = generate_body(new_ids, 5, -1, session_params=session) | (fields or {})
    body["sampling_params"] |= sampling or {}
    response = server.post("/generate", body)
    assert response.status_code == 400, response.text
    return response.text


class Chat:
    """A session of either kind. `check` closes it, and compares its turns with the reference."""

    def __init__(self, server, streaming, **options):
        self.server, self.rng = server, random.Random(streaming)
        self.id, self.turns = open_session(server, streaming=streaming, **options), []

    @property
    def history(self):
        return self.turns[-1].ids if self.turns else []

    @property
    def params(self):
        return {"id": self.id, "rid": self.turns[-1].meta["id"] if self.turns else None}

    def say(self, length, new_tokens=5, **fields):
        new_ids = random_prompt(self.rng, length)
        self.turns.append(
            turn(self.server, self.history, new_ids, new_tokens, fields, **self.params)
        )
        return self.turns[-1]

    def start(self, length, new_tokens):
        new_ids = random_prompt(self.rng, length)
        return Running(self.server, new_ids, new_tokens, self.history, session_params=self.params)

    def check(self):
        close_session(self.server, self.id)
        scored = [completion for completion in self.turns if completion.logprobs]
        assert_matches(Reference(self.server.model), scored, FLOAT32)
        self.server.assert_idle()

"""Every route that generates text, read into one form, whether it streams or not."""

import json
import re
from dataclasses import dataclass, field

import pytest

from support.parity import FLOAT32
from support.replies import answer, events

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
TOOL = {"name": "weather", "description": "The forecast."}


@dataclass(frozen=True)
class Ask:
    prompt: str
    max_tokens: int = 200
    stop: tuple = ()
    stop_regex: str | None = None
    tools: bool = True
    logprobs: bool = False


def draw_ask(rng, prompt, text, longest=200):
    """Its stop strings are parts of `text`, or only begin as one."""

    def part():
        start = rng.randrange(len(text))
        return text[start : start + rng.randint(1, 12)]

    return Ask(
        prompt,
        max_tokens=rng.choice([longest, rng.randint(1, 40)]),
        stop=tuple(part() + rng.choice(["", "#"]) for _ in range(rng.randint(0, 2))),
        stop_regex=rng.choice([None, None, re.escape(part())]),
        tools=rng.random() < 0.7,
        logprobs=rng.random() < 0.5,
    )


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # each a name, and its arguments' JSON
    logprobs: list = field(default_factory=list)
    usage: dict = field(default_factory=dict)
    finish: object = None

    def exact_parts(self):
        calls = [(name, json.loads(arguments)) for name, arguments in self.calls]
        return vars(self) | {"calls": calls, "logprobs": len(self.logprobs)}


def _counts(usage, *names):
    return {name: usage.get(name) or 0 for name in names}


def generate(send, ask, stream):
    sampling = {"max_new_tokens": ask.max_tokens, "temperature": 0, "stop": list(ask.stop)}
    body = {"text": ask.prompt, "sampling_params": sampling | {"stop_regex": ask.stop_regex}}
    parts = send("/generate", body | {"return_logprob": ask.logprobs})
    meta = parts[-1]["meta_info"]
    assert all(parts[-1]["text"].startswith(part["text"]) for part in parts)
    return Reply(
        parts[-1]["text"],
        logprobs=[entry[0] for entry in meta.get("output_token_logprobs", [])],
        usage=_counts(meta, "prompt_tokens", "completion_tokens", "reasoning_tokens")
        | {"ids": parts[-1]["output_ids"]},
        finish=meta["finish_reason"],
    )


def _openai(send, route, ask, stream, body):
    body |= {"max_tokens": ask.max_tokens, "stop": list(ask.stop), "stop_regex": ask.stop_regex}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    parts = send(route, body | {"temperature": 0})
    choices = [choice for part in parts for choice in part["choices"]]
    usage = _counts(parts[-1]["usage"], "prompt_tokens", "completion_tokens", "reasoning_tokens")
    (finish,) = filter(None, (choice["finish_reason"] for choice in choices))
    return Reply(usage=usage, finish=finish), choices


def completions(send, ask, stream):
    body = {"prompt": ask.prompt, "logprobs": 1 if ask.logprobs else None}
    reply, choices = _openai(send, "/v1/completions", ask, stream, body)
    for choice in choices:
        reply.text += choice["text"]
        reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
    return reply


def _turn(ask):
    return [{"role": "user", "content": ask.prompt}]


def chat(send, ask, stream):
    body = {"messages": _turn(ask), "logprobs": ask.logprobs}
    if ask.tools:
        body["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    reply, choices = _openai(send, "/v1/chat/completions", ask, stream, body)
    for choice in choices:
        message = choice["delta" if stream else "message"]
        reply.text += message.get("content") or ""
        reply.reasoning += message.get("reasoning_content") or ""
        for each in message.get("tool_calls") or []:
            if not stream or each["index"] == len(reply.calls):
                reply.calls.append([each["function"]["name"], ""])
            reply.calls[each["index"] if stream else -1][1] += each["function"]["arguments"] or ""
        reply.logprobs += [x["logprob"] for x in (choice.get("logprobs") or {}).get("content", [])]
    return reply


def messages(send, ask, stream):
    body = {"messages": _turn(ask), "max_tokens": ask.max_tokens, "temperature": 0}
    body |= {"tools": [TOOL | {"input_schema": SCHEMA}]} if ask.tools else {}
    reply = Reply()
    for part in send("/v1/messages", body | {"stop_sequences": list(ask.stop)}):
        for block in part.get("content") or [part.get("content_block") or part.get("delta") or {}]:
            reply.text += block.get("text") or ""
            reply.reasoning += block.get("thinking") or ""
            if block.get("type") == "tool_use":
                reply.calls.append([block["name"], "" if stream else json.dumps(block["input"])])
            if block.get("partial_json"):
                reply.calls[-1][1] += block["partial_json"]
        reply.finish = part.get("delta", part).get("stop_reason") or reply.finish
        reply.usage = _counts(part["usage"], "output_tokens") if "usage" in part else reply.usage
    return reply


def responses(send, ask, stream):
    body = {"input": ask.prompt, "max_output_tokens": ask.max_tokens + 2}
    body |= {"tools": [{"type": "function", "parameters": SCHEMA, **TOOL}]} if ask.tools else {}
    parts = send("/v1/responses", body | {"temperature": 0, "stop": list(ask.stop)})
    whole, reply = parts[-1].get("response", parts[-1]), Reply()
    for item in whole["output"]:
        text = "".join(part["text"] for part in item.get("content") or [])
        reply.text += text * (item["type"] == "message")
        reply.reasoning += text * (item["type"] == "reasoning")
        if item["type"] == "function_call":
            reply.calls.append([item["name"], item["arguments"]])
    for kind, text in (("output_text", reply.text), ("reasoning_text", reply.reasoning)):
        deltas = [part["delta"] for part in parts if part.get("type") == f"response.{kind}.delta"]
        assert not stream or "".join(deltas) == text
    reply.usage, reply.finish = _counts(whole["usage"], "total_tokens"), whole["status"]
    return reply


def _ollama(send, route, ask, body):
    options = {"num_predict": ask.max_tokens, "temperature": 0, "stop": list(ask.stop)}
    parts = send(route, body | {"options": options})
    texts = (
        part["message"]["content"] if "message" in part else part["response"] for part in parts
    )
    return Reply("".join(texts), finish=parts[-1]["done_reason"])


def ollama_chat(send, ask, stream):
    return _ollama(send, "/api/chat", ask, {"messages": _turn(ask)})


def ollama_generate(send, ask, stream):
    return _ollama(send, "/api/generate", ask, {"prompt": ask.prompt})


ROUTES = [generate, completions, chat, messages, responses, ollama_chat, ollama_generate]


def reply_of(server, route, ask, stream):
    def send(path, body):
        body = body if path == "/generate" else body | {"model": str(server.model)}
        if stream:
            return events(server, path, body)
        return [answer(server, path, body | {"stream": False})]

    return route(send, ask, stream)


def assert_all_agree(servers, route, ask):
    """Returns the first server's whole reply."""
    ways = [(server, stream) for server in servers for stream in (False, True)]
    first, *others = (reply_of(server, route, ask, stream) for server, stream in ways)
    for (server, stream), other in zip(ways[1:], others, strict=True):
        way = f"{server.info['speculative_algorithm']}, stream={stream}, {ask}"
        assert other.exact_parts() == first.exact_parts(), way
        assert other.logprobs == pytest.approx(first.logprobs, abs=FLOAT32.largest), way
    return first

"""One workload for each feature, size and interface. The prompts are text, and always new."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.client import Client, together
from benchmarks.errors import StepFailed
from benchmarks.interfaces.features import FEATURES, NUM_ADAPTERS, Feature, Fields
from benchmarks.workloads import ServerTraits, Workload

ENGINE = "engine"

_WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "with")
_STORING_SECONDS = 2.0


class Size(NamedTuple):
    requests: int
    prompt_words: int
    new_tokens: int


SIZES = {"small": Size(1, 32, 16), "large": Size(16, 512, 128)}


class Interface(NamedTuple):
    kind: str  # of request: a field of `Feature`
    route: str
    embedding_route: str = ""
    is_streamed: bool = False


INTERFACES = {
    "generate": Interface("native", "/generate", "/encode"),
    "generate-streamed": Interface("native", "/generate", is_streamed=True),
    "completions": Interface("completions", "/v1/completions", "/v1/embeddings"),
    "completions-streamed": Interface("completions", "/v1/completions", is_streamed=True),
    "chat": Interface("chat", "/v1/chat/completions"),
    "chat-streamed": Interface("chat", "/v1/chat/completions", is_streamed=True),
    ENGINE: Interface("native", "/engine/generate", "/engine/encode"),
}


@dataclass(frozen=True)
class Case(Workload):
    """The time for all of a size's requests, sent at once. The engine gets them as one batch."""

    feature: Feature
    size: Size
    interface: Interface

    unit = "ms"

    @property
    def is_engine(self) -> bool:
        return self.interface == INTERFACES[ENGINE]

    async def warm_up(self, client: Client) -> None:
        await self.measure(client, ServerTraits())  # kernels and grammars compile untimed

    async def measure(self, client: Client, traits: ServerTraits) -> float:
        texts = [
            " ".join(
                [str(random.getrandbits(32)), *random.choices(_WORDS, k=self.size.prompt_words)]
            )
            for _ in range(self.size.requests)
        ]
        if self.feature.server == "pages":
            await self._send(client, texts)
            await asyncio.sleep(_STORING_SECONDS)
            await client.flush_cache()
        return 1e3 * await self._send(client, texts)

    async def _send(self, client: Client, texts: list[str]) -> float:
        embeds = self.feature.server == "embeddings"
        route = self.interface.embedding_route if embeds else self.interface.route
        bodies = [self._body(index, text, embeds) for index, text in enumerate(texts)]
        if self.is_engine:
            return float(json.loads(await client.post(route, {"requests": bodies})))
        began = time.perf_counter()
        replies = await together(client.post(route, body) for body in bodies)
        seconds = time.perf_counter() - began
        for reply in replies:
            if (start := reply.find(b'data: {"error"')) >= 0:
                raise StepFailed(
                    f"{route} sent {reply[start : start + 300].decode(errors='replace')}"
                )
        return seconds

    def _body(self, index: int, text: str, embeds: bool) -> Fields:
        kind = self.interface.kind
        if embeds:
            return {"text": text} if kind == "native" else {"model": "default", "input": text}
        new_tokens = 1 if self.feature.is_prefill else self.size.new_tokens
        sampling = {"temperature": 1.0, "ignore_eos": True}
        body: Fields = getattr(self.feature, kind) | {"stream": self.interface.is_streamed}
        if self.feature.server == "adapters":
            body["lora_path"] = str(index % NUM_ADAPTERS)
        if kind == "native":
            sampling |= {"max_new_tokens": new_tokens, **body.get("sampling_params", {})}
            return body | {"text": text, "sampling_params": sampling}
        chat = {"messages": [{"role": "user", "content": text}]}
        prompt = chat if kind == "chat" else {"prompt": text}
        return {"model": "default", "max_tokens": new_tokens, **prompt, **sampling, **body}


def _has(interface: Interface, feature: Feature) -> bool:
    if feature.server == "embeddings":
        return bool(interface.embedding_route)
    return getattr(feature, interface.kind) is not None and not (
        feature.is_prefill and interface.is_streamed
    )


_CASES = (
    Case(f"{feature_name}/{size_name}/{interface_name}", None, feature, size, interface)
    for feature_name, feature in FEATURES.items()
    for size_name, size in SIZES.items()
    for interface_name, interface in INTERFACES.items()
    if _has(interface, feature)
)
WORKLOADS = {case.name: case for case in _CASES}

"""A stream from /generate is queued before its headers are written, and they still come first."""

import asyncio
from contextlib import nullcontext

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fails", [False, True])
def test_the_request_starts_first(fails):
    from sglang.srt.entrypoints.http_server import _EarlyStreamingResponse

    events = []

    async def content():
        events.append("started")
        if fails:
            raise KeyError
        yield b"token"

    async def send(message):
        events.append(message.get("status") or message["body"])

    async def respond():
        with pytest.raises(KeyError) if fails else nullcontext():
            await _EarlyStreamingResponse(content()).stream_response(send)
        return list(events)

    assert asyncio.run(respond()) == ["started", 200, *([] if fails else [b"token", b""])]

"""A request and what came back."""

import functools
import json
import re
import time
from dataclasses import dataclass, field

_SHOWN = 700  # characters of a request, and of its reply


@dataclass(eq=False)
class Exchange:
    """Times are those of `time.monotonic`."""

    route: str
    body: dict
    sent: float = field(default_factory=time.monotonic)
    begun: float | None = None  # when the first of the reply arrived
    ended: float | None = None
    status: int | None = None
    parts: list = field(default_factory=list)  # the reply's text, or the events of its stream

    @functools.cached_property
    def reply(self):
        return json.loads(self.parts[-1])

    @property
    def error(self):
        """The status and words of a refusal or failure. A stream has them in its last event."""
        if self.status != 200:
            return self.status, self.parts[-1]
        if not self.parts:
            return 500, "the stream ended without an event"
        if not (self.body.get("stream") and isinstance(reply := self.reply, dict)):
            return None
        if error := reply.get("error"):
            return error.get("code", 400), error["message"]
        reason = reply.get("meta_info", {}).get("finish_reason") or {}
        return (reason["status_code"], reason["message"]) if reason.get("status_code") else None

    @property
    def is_withdrawn(self):
        """Aborted before it reached the scheduler: HTTP 499, or 400 on the OpenAI routes.

        Or turned away between the buckets of an update.
        """
        status, words = self.error or (200, "")
        if status == 503:
            return "Hidden Decoding" in words
        return status in (400, 499) and bool(re.search(r"Request \w+ was aborted", words))

    def record(self, whole=True):
        """For JSON. Unless `whole`, only the start of the reply's last part, and no embeddings."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if not whole and "input_embeds" in self.body:
            fields["body"] = self.body | {"input_embeds": len(self.body["input_embeds"])}
        return fields if whole else fields | {"parts": [part[:_SHOWN] for part in self.parts[-1:]]}

    def __str__(self):
        got = f"HTTP {self.status} {self.parts[-1][:_SHOWN]}" if self.parts else "nothing"
        return f"{self.route} {json.dumps(self.body, separators=(',', ':'))[:_SHOWN]} got {got}"

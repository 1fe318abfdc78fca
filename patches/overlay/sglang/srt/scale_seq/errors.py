"""The errors that users of a Hidden Decoding model can cause."""

HELD_REQUESTS = (
    "the cache cannot be flushed while requests are paused in place; pause with mode retract, "
    "or send flush_cache false to keep the old weights' KV."
)


class Refused(SystemExit, ValueError):
    """Stops the start. Uncaught, it prints a line for each reason and no traceback."""

    def __init__(self, *reasons: str) -> None:
        super().__init__("\n".join(f"Hidden Decoding: {reason}" for reason in reasons))
        self.reasons = reasons

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return Refused, self.reasons

"""The errors that users of a Hidden Decoding model can cause."""

HELD_REQUESTS = (
    "the cache cannot be flushed while paused requests are held; pause with mode abort, "
    "or send flush_cache false to keep the old weights' KV."
)


class Refused(SystemExit, ValueError):
    """Stops the start. Uncaught, it prints its one line and no traceback."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Hidden Decoding: {reason}")

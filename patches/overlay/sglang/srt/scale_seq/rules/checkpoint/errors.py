"""What the rules raise. A message names the cause and the way out, with no full stop."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager


class BadCheckpoint(ValueError):
    """A checkpoint or an update does not fit the model. No weight has been changed."""


class MissingFile(BadCheckpoint):
    """A file that a download would bring is not there."""


class NoWeights(MissingFile):
    """The folder holds no weights at all, as before a download."""


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Where a message gives a command for the checkpoint, make it one that can be pasted."""
    try:
        yield
    except BadCheckpoint as error:
        error.args = (str(error).replace("expand FOLDER", f"expand {shlex.quote(model)}"),)
        raise

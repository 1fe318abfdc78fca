"""Set-up steps that run once, resume after an interruption, and never run twice at a time."""

from __future__ import annotations

import fcntl
import hashlib
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from devtools.project import ROOT, SetupError

_SHOWN_LINES = 15
_log: Path | None = None


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def keep_output_in(log: Path) -> None:
    """Start this log afresh. From here on it gets what `run` would show."""
    global _log
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    _log = log


def last_lines(output: str) -> str:
    return "\n".join(output.strip().splitlines()[-_SHOWN_LINES:])


def run(*command: str | Path) -> None:
    """Run a command in the clone's root. Its output goes to the log if one is kept, else stderr."""
    if _log:
        with _log.open("ab") as log:
            start = log.tell()
            code = subprocess.call(command, cwd=ROOT, stdout=log, stderr=log)
        if code:
            print(last_lines(_log.read_bytes()[start:].decode(errors="replace")), file=sys.stderr)
    else:
        code = subprocess.call(command, cwd=ROOT, stdout=sys.stderr)
    if code:
        raise SetupError(
            f"`{shlex.join(map(str, command))}` failed, for the reason above. "
            "Mend that and run make again: it goes on from this step."
        )


def digest(*files: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder against other makes. The lock ends with the process, however that ends."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another make, which is setting up {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def once(stamp: Path, inputs: str, title: str, action: Callable[[bool], None]) -> None:
    """Call `action` unless it has finished with these inputs. It learns if it was cut short."""
    recorded = stamp.read_text() if stamp.exists() else None
    if recorded == inputs:
        return
    say(title)
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text("")
    action(recorded == "")
    stamp.write_text(inputs)

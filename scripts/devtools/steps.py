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


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command: str | Path) -> None:
    """Run a command in the clone's root. Its output goes to stderr, as progress."""
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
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

"""A trainer that saves at the worst moment. It runs in a test's server, as its prelude."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

_PLAN = "SAVING_PLAN"


def environment(folder):
    return {"SGLANG_TEST_PRELUDE": __file__, _PLAN: str(folder / "plan")}


def plan(folder, moves, event, name, by_second_rank=False):
    """Rename each of `moves` once, at an audit event whose first argument ends in `name`."""
    (folder / "plan.first").unlink(missing_ok=True)
    moves = [list(map(str, move)) for move in moves]
    (folder / "plan").write_text(json.dumps([event, name, by_second_rank, moves]))


def has_saved(folder):
    return not (folder / "plan").exists()


def _on_event(event, arguments):
    file = os.environ[_PLAN]
    if event not in ("open", "os.scandir") or str(arguments[0]).startswith(file):
        return
    with suppress(FileNotFoundError, json.JSONDecodeError):
        wanted, name, by_second_rank, moves = json.loads(Path(file).read_text())
        if event != wanted or not str(arguments[0]).endswith(name):
            return
        if by_second_rank:
            with suppress(FileExistsError):
                os.symlink(str(os.getpid()), f"{file}.first")
            if os.readlink(f"{file}.first") == str(os.getpid()):
                return
            time.sleep(1)  # for the first to finish its read
        os.unlink(file)
        for source, target in moves:
            os.replace(source, target)


if __name__ == "__main__":
    sys.addaudithook(_on_event)

"""Trees of real sglang files to patch, and preludes that kill the command midway."""

import json
import zipfile
from functools import cache

from scale_seq.git import blob_id
from scale_seq.install.record import released_records
from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import pinned_wheel
from tool.helpers import commit_all, git, run, write_files

SCHEDULER = "srt/managers/scheduler.py"

SIGNAL_AT_A_RENAME = """
import itertools, os
calls, replace = itertools.count(), os.replace
def signal_then_replace(*args):
    if next(calls) == {call}:
        os.kill(os.getpid(), {signal})
    replace(*args)
os.replace = signal_then_replace
"""
KILL_AFTER_GIT = """
import os, signal, subprocess
run = subprocess.run
def run_then_die(command, **options):
    done = run(command, **options)
    if {step!r} in command:
        os.kill(os.getpid(), signal.SIGKILL)
    return done
subprocess.run = run_then_die
"""


def offline(folder):
    """Variables under which there is no cached wheel, and pip can fetch none."""
    return {"SCALE_SEQ_CACHE": folder / "no cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": ""}


def status(target, *options, **variables):
    return json.loads(run("status", "--json", target, *options, **variables))


def is_patched(package, series):
    return all(
        blob_id((package / path).read_bytes()) == blob
        for path, blob in series.patched_blobs.items()
    )


def wheel_files(wheel):
    """Every file that any stack touches on any release, and those that mark a package."""
    names = {"__init__.py", "version.py", "srt/models/qwen3.py", SCHEDULER}
    names |= {"srt/managers/schedule_batch.py", *Stack().touched_paths()}
    names |= {path for record in released_records() for path in record.stock_blobs}
    with zipfile.ZipFile(wheel) as archive:
        present = [name for name in sorted(names) if f"sglang/{name}" in archive.NameToInfo]
        return {name: archive.read(f"sglang/{name}") for name in present}


@cache
def release_files(version):
    return wheel_files(pinned_wheel(Stack().release(version)))


def install(virtualenv, version, files):
    site = virtualenv / "lib/python3.12/site-packages"
    write_files(site / "sglang", files)
    (site / f"sglang-{version}.dist-info").mkdir()
    return site / "sglang"


def make_repository(folder, files):
    write_files(folder / "python/sglang", files)
    git(folder, "init", "--quiet")
    commit_all(folder, "upstream")
    return folder


def head(repository):
    return git(repository, "rev-parse", "HEAD")

"""Trees that the first released version patched. That version itself is run to make them."""

import py_compile
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scale_seq.install.record import Record, released_records
from scale_seq.stack.series import Stack
from tool.helpers import append, environment, git, run, snapshot
from tool.trees import (
    KILL_AFTER_GIT,
    SCHEDULER,
    SIGNAL_AT_A_RENAME,
    head,
    install,
    is_patched,
    make_repository,
    offline,
    release_files,
    status,
)

# `git archive 6ce978a scripts/scale_seq patches | xz -9`, because a shallow clone lacks the commit.
FIRST_VERSION = Path(__file__).with_name("first_version.tar.xz")
RELEASES = ["0.5.17", "1.0.1"]


@pytest.fixture(scope="module")
def old_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first version")
    subprocess.run(["tar", "-xf", FIRST_VERSION, "-C", folder], check=True)
    return folder


def old_tool(old_project, *args, prelude="", code=0):
    program = f"{prelude}\nfrom scale_seq.cli import main\nmain()"
    command = [sys.executable, "-c", program, *args]
    variables = environment(PYTHONPATH=old_project / "scripts")
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr


def old_series(old_project, release):
    return Stack(old_project / "patches").series(release)


def test_shipped_records_are_those_of_the_first_version(old_project):
    for release in RELEASES:
        assert Record.of(old_series(old_project, release)) in released_records()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("way", ["apply", "apply --commit", "git am"])
def test_reported_upgraded_and_restored(tmp_path, old_project, release, way):
    repository = make_repository(tmp_path / "sglang", release_files(release))
    package, old = repository / "python/sglang", old_series(old_project, release)
    stock, base, series = snapshot(repository), head(repository), Stack().series(release)
    if way == "git am":
        git(repository, "am", *(old_project / "patches" / patch.name for patch in old.patches))
    else:
        old_tool(old_project, *way.split(), repository)
    for path in old.added_paths:
        py_compile.compile(package / path)
    untouched = tmp_path / "not upgraded"
    subprocess.run(["cp", "-a", repository, untouched], check=True)

    found = status(repository)
    assert (found["state"], found["release"], found["edited"]) == ("outdated", release, [])
    assert (found["stack"], found["patches"]) == (old.digest, [p.name for p in old.patches])

    run("apply", repository, *([] if way == "apply" else ["--commit"]))
    assert is_patched(package, series)
    assert status(repository)["state"] == "applied"
    ours = [path for path in (package / "srt/scale_seq").rglob("*") if path.suffix != ".pyc"]
    wanted = [package / path for path in series.added_paths]
    for path in ours:
        folder = path.parent if path.name == "__pycache__" else path
        assert any(file.is_relative_to(folder) for file in wanted), path
    if way != "apply":
        assert git(repository, "rev-list", "--count", f"{base}..") == str(len(series.patches))
        assert git(repository, "diff", "HEAD") == ""

    for tree in (repository, untouched):
        run("revert", tree)
        assert snapshot(tree) == stock
        assert head(tree) == base
        assert git(tree, "status", "--porcelain", "--ignored") == ""


@pytest.mark.parametrize("release", RELEASES)
def test_edit_after_the_old_stack_is_kept_offline(tmp_path, old_project, release):
    package = install(tmp_path / "env", release, release_files(release))
    old_tool(old_project, "apply", package)
    append(package / SCHEDULER, "# Mine.\n")
    assert status(package, **offline(tmp_path))["edited"] == [SCHEDULER]
    run("apply", package, **offline(tmp_path))
    run("revert", package, **offline(tmp_path))
    assert (package / SCHEDULER).read_bytes() == release_files(release)[SCHEDULER] + b"# Mine.\n"


@pytest.mark.parametrize(
    ("release", "kill", "then"),
    [
        ("0.5.17", SIGNAL_AT_A_RENAME.format(call=30, signal=int(signal.SIGKILL)), "apply"),
        ("1.0.1", SIGNAL_AT_A_RENAME.format(call=30, signal=int(signal.SIGKILL)), "revert"),
        ("0.5.17", KILL_AFTER_GIT.format(step="update-ref"), "revert"),
        ("1.0.1", KILL_AFTER_GIT.format(step="reset"), "apply"),
    ],
    ids=["renames, apply", "renames, revert", "branch moved, revert", "index reset, apply"],
)
def test_journal_of_an_interrupted_old_apply(tmp_path, old_project, release, kill, then):
    repository = make_repository(tmp_path / "sglang", release_files(release))
    stock, base = snapshot(repository), head(repository)
    old_tool(old_project, "apply", "--commit", repository, prelude=kill, code=-signal.SIGKILL)
    assert "half changed" in run("status", repository, code=1)
    if then == "apply":
        run("apply", repository)
        assert is_patched(repository / "python/sglang", Stack().series(release))
    run("revert", repository)
    assert (snapshot(repository), head(repository)) == (stock, base)
    assert git(repository, "status", "--porcelain", "--ignored") == ""

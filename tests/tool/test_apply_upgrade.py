"""Trees that earlier versions patched. Each version itself is run to make them."""

import json
import py_compile
import signal
import subprocess
from typing import NamedTuple

import pytest

from scale_seq.install.record import released_records
from scale_seq.stack.series import Stack
from support.released import VERSIONS, Released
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

RELEASES = ["0.5.17", "1.0.1"]
PRINT_RECORD = """
import json, sys
from scale_seq.stack import Stack
series = Stack().series(sys.argv[1])
added = [path for path, blob in series.stock_blobs.items() if blob is None]
print(json.dumps([series.digest, [patch.name for patch in series.patches], added]))
"""


class OldSeries(NamedTuple):
    digest: str
    names: list
    added_paths: list


@pytest.fixture(scope="module", params=VERSIONS)
def old_project(request, tmp_path_factory):
    return Released(request.param, tmp_path_factory.mktemp("old version"))


def old_tool(old_project, *args, **options):
    old_project.run(*args, variables=environment(), **options)


def old_series(old_project, release):
    return OldSeries(*json.loads(old_project.python(PRINT_RECORD, release)))


def test_a_record_ships_for_each_old_series(old_project):
    shipped = {(record.release, record.stack) for record in released_records()}
    for listing in old_project.folder.glob("patches/*/series"):
        release = listing.parent.name
        assert (release, old_series(old_project, release).digest) in shipped


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("way", ["apply", "apply --commit", "git am"])
def test_reported_upgraded_and_restored(tmp_path, old_project, release, way):
    repository = make_repository(tmp_path / "sglang", release_files(release))
    package, old = repository / "python/sglang", old_series(old_project, release)
    stock, base, series = snapshot(repository), head(repository), Stack().series(release)
    if way == "git am":
        git(repository, "am", *(old_project.folder / "patches" / name for name in old.names))
    else:
        old_tool(old_project, *way.split(), repository)
    for path in old.added_paths:
        py_compile.compile(package / path)
    untouched = tmp_path / "not upgraded"
    subprocess.run(["cp", "-a", repository, untouched], check=True)

    found = status(repository)
    assert (found["state"], found["release"], found["edited"]) == ("outdated", release, [])
    assert (found["stack"], found["patches"]) == (old.digest, old.names)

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
    if old_project.version != "0.1.0":
        kill = kill.replace("'reset'", "'update-index'")
    old_tool(old_project, "apply", "--commit", repository, prelude=kill, code=-signal.SIGKILL)
    assert "half changed" in run("status", repository, code=1)
    if then == "apply":
        run("apply", repository)
        assert is_patched(repository / "python/sglang", Stack().series(release))
    run("revert", repository)
    assert (snapshot(repository), head(repository)) == (stock, base)
    assert git(repository, "status", "--porcelain", "--ignored") == ""

"""Bad input and interruptions: one clear message, and no file changed."""

import errno
import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from scale_seq.errors import ToolError
from scale_seq.install.apply import apply
from scale_seq.install.receipt import RECEIPT_FILE
from scale_seq.install.target import Target
from scale_seq.stack.series import Stack
from tool.helpers import append, edit, git, refusal, run, scale_seq, snapshot, write_files
from tool.trees import KILL_AFTER_GIT, SIGNAL_AT_A_RENAME, is_patched, status


def test_no_sglang(tmp_path):
    assert "There is no sglang in" in refusal(tmp_path, "apply", tmp_path)
    hide_sglang = "import sys; sys.modules['sglang'] = None"
    assert "sglang is not installed" in scale_seq("apply", prelude=hide_sglang, code=2)


def test_users_file_in_the_way_is_kept(package, series):
    write_files(package, {series.added_paths[-1]: "mine = True\n"})
    assert series.added_paths[-1] in refusal(package, "apply", package)


def test_published_patch_is_recognised(package):
    append(package / "srt/managers/schedule_batch.py", "scale_seq_factor = 1\n")
    assert "published Hidden Decoding patch" in refusal(package, "apply", package)


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_read_only_tree(package, options):
    (package / "srt/models").chmod(0o555)
    assert "srt/models is read-only" in refusal(package, "apply", package, *options)


def test_no_git(tmp_path, package):
    assert "Install git" in refusal(package, "apply", package, PATH=tmp_path / "nothing")


def test_eight_applies_at_once_all_succeed(package, series):
    with ThreadPoolExecutor(8) as ranks:
        outputs = list(ranks.map(lambda _: scale_seq("apply", package), range(8)))
    assert sum("Already applied" in output for output in outputs) == 7
    assert is_patched(package, series)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"original": "e', '"original": "f', 1),
    ],
    ids=["cut off", "other JSON", "one character"],
)
def test_damaged_receipt_has_a_way_out(package, damage):
    stock = snapshot(package)
    run("apply", package)
    receipt = package / RECEIPT_FILE
    receipt.write_text(damage(receipt.read_text()))
    for command in ("apply", "status", "revert"):
        assert "is damaged. Run `scale-seq revert --force`" in refusal(package, command, package)
    run("revert", "--force", package)
    assert snapshot(package) == stock


def test_damaged_receipt_of_a_stack_that_is_gone(package):
    stock = snapshot(package)
    write_files(package, {RECEIPT_FILE: "{"})
    assert "not applied" in run("revert", "--force", package)
    assert snapshot(package) == stock


def test_receipt_from_a_later_version(package):
    write_files(package, {RECEIPT_FILE: json.dumps({"format": 2})})
    assert "Upgrade sglang-scale-seq" in refusal(package, "revert", "--force", package)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" backend_9 = 9", " backend_9 = 99"),
        ("@@ -8,7 +8,7 @@", "@@ -8,8 +8,8 @@"),
        (" backend_13 = 13\n", " backend_13 = 13"),
    ],
    ids=["wrong context", "wrong hunk count", "no final newline"],
)
def test_broken_last_patch_changes_no_file(mini, old, new):
    package = mini.install("1.0")
    edit(mini.patches / "hooks/registry.patch", old, new)
    message = refusal(package, "apply", package, **mini.variables)
    assert "hooks/registry.patch does not apply" in message


def test_patch_outside_the_wheel_is_refused(mini):
    package = mini.install("1.0")
    edit(mini.patches / "hooks/registry.patch", "python/sglang/srt/", "test/srt/")
    assert "an installed sglang lacks" in refusal(package, "apply", package, **mini.variables)


@pytest.mark.parametrize("call", [1, 3, 6])
def test_kill_midway_is_undone_by_the_next_command(package, call):
    stock = snapshot(package)
    kill = SIGNAL_AT_A_RENAME.format(call=call, signal=int(signal.SIGKILL))
    scale_seq("apply", package, prelude=kill, code=-signal.SIGKILL)
    assert "half changed" in run("status", package, code=1)
    run("revert", package)
    assert snapshot(package) == stock

    scale_seq("apply", package, prelude=kill, code=-signal.SIGKILL)
    assert "Applied" in run("apply", package)
    run("revert", package)
    assert snapshot(package) == stock


@pytest.mark.parametrize("step", ["fast-import", "update-index", "update-ref"])
def test_kill_during_commit_leaves_the_branch_as_it_was(repository, hooked_file, step):
    append(repository / "python/sglang" / hooked_file)
    git(repository, "add", "--all")

    def state():
        return snapshot(repository), git(repository, "log"), git(repository, "diff", "--cached")

    before, kill = state(), KILL_AFTER_GIT.format(step=step)
    scale_seq("apply", "--commit", repository, prelude=kill, code=-signal.SIGKILL)
    run("revert", repository)
    assert state() == before


@pytest.mark.parametrize("step", ["update-index", "update-ref"])
def test_kill_during_revert_leaves_the_commits(repository, step):
    run("apply", "--commit", repository)
    tip, kill = git(repository, "rev-parse", "HEAD"), KILL_AFTER_GIT.format(step=step)
    scale_seq("revert", repository, prelude=kill, code=-signal.SIGKILL)
    assert "Already applied" in run("apply", repository)
    assert status(repository)["state"] == "applied"
    assert git(repository, "rev-parse", "HEAD") == tip
    assert git(repository, "status", "--porcelain") == ""


def test_polite_kill_waits_until_the_tree_is_whole(package):
    terminate = SIGNAL_AT_A_RENAME.format(call=3, signal=int(signal.SIGTERM))
    scale_seq("apply", package, prelude=terminate, code=-signal.SIGTERM)
    assert "Already applied" in run("apply", package)


@pytest.mark.parametrize("function", ["chmod", "replace"])
def test_full_disk_at_any_step_changes_nothing(mini, monkeypatch, function):
    package = mini.install("1.0")
    stock, real = snapshot(package), getattr(os, function)
    for failing_call in range(7):  # Four files, and the three in .scale-seq/.
        calls = itertools.count(-failing_call)

        def fail_once(*args, calls=calls, **options):
            if next(calls) == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args, **options)

        monkeypatch.setattr(os, function, fail_once)
        with pytest.raises(ToolError, match="No space left on device. No file was changed"):
            apply(Stack(mini.patches), Target(package))
        assert snapshot(package) == stock

"""Bad input and interruptions: one clear message, and no file changed."""

import errno
import itertools
import json
import os
import signal
import zipfile

import pytest

from scale_seq import transaction
from scale_seq.errors import ToolError
from scale_seq.install.apply import apply
from scale_seq.install.receipt import RECEIPT_FILE
from scale_seq.install.target import Target
from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import unpinned_wheel
from tool.helpers import append, edit, refusal, scale_seq, snapshot, write_files

SIGNAL_AT_A_RENAME = """
import itertools, os
calls, replace = itertools.count(), os.replace
def signal_then_replace(*args):
    if next(calls) == {call}:
        os.kill(os.getpid(), {signal})
    replace(*args)
os.replace = signal_then_replace
"""


def test_unsupported_release_is_named(package, series):
    (package.parent / f"sglang-{series.version}.dist-info").rename(
        package.parent / "sglang-0.4.9.dist-info"
    )
    for command in ("apply", "status"):
        message = refusal(package, command, package)
        assert "sglang 0.4.9, which is not supported" in message and series.version in message


@pytest.mark.slow
def test_real_unsupported_release_is_named(tmp_path, series):
    with zipfile.ZipFile(unpinned_wheel("0.5.18")) as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith("sglang/")])
    message = refusal(tmp_path, "apply", tmp_path)
    assert "sglang 0.5.18, which is not supported" in message and series.version in message


def test_no_sglang(tmp_path):
    assert "There is no sglang in" in refusal(tmp_path, "apply", tmp_path)
    hide_sglang = "import sys; sys.modules['sglang'] = None"
    assert "sglang is not installed" in refusal(tmp_path, "apply", prelude=hide_sglang)


def test_edited_stock_file_is_named(package, repository, hooked_file):
    for folder in (package, repository / "python/sglang"):
        append(folder / hooked_file)
        message = refusal(folder, "apply", folder)
        assert hooked_file in message and "edited" in message


def test_users_file_in_the_way_is_kept(package):
    write_files(package, {"srt/models/qwen3_scale_seq.py": "mine = True\n"})
    assert "srt/models/qwen3_scale_seq.py" in refusal(package, "apply", package)


def test_published_patch_is_recognised(package):
    append(package / "srt/managers/schedule_batch.py", "scale_seq_factor = 1\n")
    assert "published Hidden Decoding patch" in refusal(package, "apply", package)


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_read_only_tree(package, options):
    (package / "srt/models").chmod(0o555)
    assert "srt/models is read-only" in refusal(package, "apply", package, *options)


def test_no_git(tmp_path, package):
    assert "Install git" in refusal(package, "apply", package, PATH=tmp_path / "nothing")


def test_two_applies_at_once(package):
    with transaction.exclusive(package):
        assert "Another scale-seq" in refusal(package, "apply", package)
    assert "Applied" in scale_seq("apply", package)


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
    scale_seq("apply", package)
    receipt = package / RECEIPT_FILE
    receipt.write_text(damage(receipt.read_text()))
    for command in ("apply", "status", "revert"):
        assert "is damaged. Run `scale-seq revert --force`" in refusal(package, command, package)
    scale_seq("revert", "--force", package)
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
    edit(mini.patches / "1.0/registry.patch", old, new)
    message = refusal(package, "apply", package, **mini.variables)
    assert "1.0/registry.patch does not apply" in message


def test_patch_outside_the_wheel_is_refused(mini):
    package = mini.install("1.0")
    edit(mini.patches / "1.0/registry.patch", "python/sglang/srt/", "test/srt/")
    assert "an installed sglang lacks" in refusal(package, "apply", package, **mini.variables)


@pytest.mark.parametrize("call", [1, 3, 6])
def test_kill_midway_is_undone_by_the_next_command(package, call):
    stock = snapshot(package)
    kill = SIGNAL_AT_A_RENAME.format(call=call, signal=int(signal.SIGKILL))
    scale_seq("apply", package, prelude=kill, code=-signal.SIGKILL)
    assert "half changed" in scale_seq("status", package, code=1)
    scale_seq("revert", package)
    assert snapshot(package) == stock

    scale_seq("apply", package, prelude=kill, code=-signal.SIGKILL)
    assert "Applied" in scale_seq("apply", package)
    scale_seq("revert", package)
    assert snapshot(package) == stock


def test_polite_kill_waits_until_the_tree_is_whole(package):
    terminate = SIGNAL_AT_A_RENAME.format(call=3, signal=int(signal.SIGTERM))
    scale_seq("apply", package, prelude=terminate, code=-signal.SIGTERM)
    assert "Already applied" in scale_seq("apply", package)


@pytest.mark.parametrize("function", ["chmod", "replace"])
def test_full_disk_at_any_step_changes_nothing(mini, monkeypatch, function):
    package = mini.install("1.0")
    stock, real = snapshot(package), getattr(os, function)
    for failing_call in range(5):  # Three files, the receipt and its ignore file.
        calls = itertools.count(-failing_call)

        def fail_once(*args, calls=calls, **options):
            if next(calls) == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args, **options)

        monkeypatch.setattr(os, function, fail_once)
        with pytest.raises(ToolError, match="No space left on device. No file was changed"):
            apply(Stack(mini.patches), Target(package))
        assert snapshot(package) == stock

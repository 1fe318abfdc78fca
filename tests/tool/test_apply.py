"""apply, status and revert, with the real series on the real release's files."""

import os
import py_compile
import shutil

import pytest

from scale_seq.git import blob_id
from scale_seq.stack.series import Stack
from tool.helpers import commit_all, git, refusal, run, scale_seq, snapshot, write_files
from tool.trees import is_patched, status


@pytest.fixture
def patches(tmp_path):
    return shutil.copytree(Stack().root, tmp_path / "other patches")


def test_apply_then_revert_restores_every_byte(package, series, hooked_file):
    (package / hooked_file).chmod(0o755)
    stock = snapshot(package.parent)
    assert status(package)["state"] == "stock"

    assert "Applied" in run("apply", package)
    assert is_patched(package, series)
    assert os.access(package / hooked_file, os.X_OK)
    found = status(package)
    assert (found["state"], found["release"], found["edited"]) == ("applied", series.version, [])
    assert found["patches"] == [patch.name for patch in series.patches]

    for path, blob in series.stock_blobs.items():
        if blob is None and path.endswith(".py"):
            py_compile.compile(package / path)
    run("revert", package)
    assert snapshot(package.parent) == stock
    assert "Nothing to revert" in run("revert", package)


def test_applying_twice_changes_nothing(package):
    run("apply", package)
    applied = snapshot(package)
    assert "Already applied" in run("apply", package)
    assert snapshot(package) == applied


def test_check_changes_nothing(package):
    stock = snapshot(package)
    assert "Would apply" in run("apply", "--check", package)
    assert snapshot(package) == stock


def test_default_target_is_the_importable_sglang(package, series):
    scale_seq("apply", prelude=f"import sys; sys.path.insert(0, {str(package.parent)!r})")
    assert is_patched(package, series)


def test_virtualenv_inside_another_repository(tmp_path, package, series):
    git(tmp_path, "init", "--quiet")
    (tmp_path / "scratch").mkdir()
    scale_seq("apply", "my env", cwd=tmp_path, TMPDIR=tmp_path / "scratch", GIT_DIR=".git")
    assert is_patched(package, series)
    assert "No git repository tracks" in refusal(package, "apply", "--commit", package)


def test_hard_links_keep_the_stock_content(tmp_path, package, series):
    cache = shutil.copytree(package, tmp_path / "uv cache", copy_function=os.link)
    stock = snapshot(cache)
    run("apply", package)
    assert is_patched(package, series)
    assert snapshot(cache) == stock


def test_patches_checked_out_with_crlf(package, patches, series):
    for file in filter(os.path.isfile, patches.rglob("*")):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    run("apply", package, "--patches", patches)
    assert is_patched(package, series)
    assert status(package)["state"] == "applied"


def test_tree_checked_out_with_crlf_keeps_its_line_ends(package, stock_files, series, hooked_file):
    write_files(package, {n: text.replace(b"\n", b"\r\n") for n, text in stock_files.items()})
    stock = snapshot(package)
    run("apply", package)
    patched = (package / hooked_file).read_bytes()
    assert patched.count(b"\n") == patched.count(b"\r\n")
    assert blob_id(patched.replace(b"\r\n", b"\n")) == series.patched_blobs[hooked_file]
    run("revert", package)
    assert snapshot(package) == stock


def test_older_stack_is_upgraded_in_place(package, older_patches, series):
    stock = snapshot(package)
    run("apply", package, "--patches", older_patches)
    assert status(package)["state"] == "outdated"
    assert "in place of" in run("apply", package)
    assert is_patched(package, series)
    run("revert", package)
    assert snapshot(package) == stock


def test_upgrade_undoes_a_dropped_patch(tmp_path, package, older_patches):
    direct = shutil.copytree(package, tmp_path / "direct/sglang")
    run("apply", direct, "--patches", older_patches)
    run("apply", package)
    run("apply", package, "--patches", older_patches)
    assert snapshot(package) == snapshot(direct)


def test_reinstalled_sglang_is_patched_again(package, stock_files, series):
    run("apply", package)
    write_files(package, stock_files)
    assert status(package)["state"] == "stock"
    run("apply", package)
    assert is_patched(package, series)


def test_revert_puts_no_old_file_into_a_newer_sglang(tmp_path, package, stock_files):
    newer = {name: text + b"# A later release.\n" for name, text in stock_files.items()}
    write_files(tmp_path / "newer", newer)
    run("apply", package)
    write_files(package, newer)
    run("revert", "--force", package)
    assert snapshot(package) == snapshot(tmp_path / "newer")


def test_commit_makes_one_commit_a_patch(repository, series):
    base = git(repository, "rev-parse", "HEAD")
    write_files(repository, {"notes.txt": "mine"})
    git(repository, "add", "notes.txt")

    run("apply", "--commit", repository)
    subjects = git(repository, "log", "--reverse", "--format=%s", f"{base}..").splitlines()
    assert subjects == [patch.field("Subject") for patch in series.patches]
    assert is_patched(repository / "python/sglang", series)
    assert git(repository, "status", "--porcelain") == "A  notes.txt"
    assert "Already applied" in run("apply", "--commit", repository)

    assert git(repository, "for-each-ref", "--format=%(refname)", "refs/scale-seq") == ""

    run("revert", repository)
    assert git(repository, "rev-parse", "HEAD") == base
    assert git(repository, "status", "--porcelain", "--ignored") == "A  notes.txt"


def test_commit_replaces_an_older_stacks_commits(repository, older_patches, series):
    run("apply", "--commit", repository, "--patches", older_patches)
    run("apply", "--commit", repository)
    assert git(repository, "rev-list", "--count", "HEAD") == str(1 + len(series.patches))
    assert git(repository, "status", "--porcelain") == ""


def test_revert_keeps_commits_made_since(repository):
    run("apply", "--commit", repository)
    write_files(repository, {"notes.txt": "mine"})
    commit_all(repository, "my work")
    assert "its commits stay" in run("revert", repository)
    assert git(repository, "log", "-1", "--format=%s") == "my work"


def test_failed_commit_leaves_files_and_branch(repository):
    base = git(repository, "rev-parse", "HEAD")
    (repository / ".git/index.lock").touch()
    assert "index.lock" in refusal(repository, "apply", "--commit", repository)
    assert git(repository, "rev-parse", "HEAD") == base


def test_tree_patched_by_plain_git_am(repository, series):
    stock = snapshot(repository)
    git(repository, "am", *(Stack().root / patch.name for patch in series.patches))
    assert status(repository)["state"] == "applied-without-receipt"
    assert "Already applied" in run("apply", repository)
    assert "no receipt" in refusal(repository, "revert", repository)
    run("revert", "--force", repository)
    assert snapshot(repository) == stock


@pytest.mark.parametrize("command", ["--help", "status", "apply"])
def test_commands_take_under_a_second(package, command):
    # CPU time, git's included: the clock would measure how busy the machine is.
    before = os.times()
    scale_seq(command, *([] if command == "--help" else [package]))
    after = os.times()
    assert sum(after[2:4]) - sum(before[2:4]) < 1

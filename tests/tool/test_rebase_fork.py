"""rebase --onto PATH reports on a fork's tree, and leaves it as it was."""

import json
import shutil

import pytest

from tool.helpers import commit_all, edit, git, snapshot, write_files
from tool.miniature import UPSTREAM


@pytest.fixture
def fork(mini):
    """A git checkout on upstream's layout, which states no version."""
    folder = mini.root / "our fork"
    write_files(folder / "python/sglang", UPSTREAM)
    git(folder, "init", "--quiet")
    commit_all(folder, "upstream")
    return folder


def report_on(mini, path, *options, code=0):
    before = snapshot(mini.root)
    report = json.loads(mini.run("rebase", "--onto", path, "--json", *options, code=code))
    assert snapshot(mini.root) == before
    return report


def verdicts(report):
    return {p["name"]: p["verdict"] for p in report["patches"] if p["verdict"] != "clean"}


def test_uncommitted_changes_count_and_git_is_untouched(mini, fork):
    srt = fork / "python/sglang/srt"
    edit(srt / "pool.py", "value 10", "value ten")
    edit(srt / "registry.py", "backend_8 = 8", "backend_8 = 88")
    edit(srt / "layers.py", "q, k", "q, k, v")
    before = snapshot(fork / ".git")
    report = report_on(mini, fork, code=1)
    assert verdicts(report) == {"hooks/kv-pool.patch": "conflict", "hooks/registry.patch": "merged"}
    assert [name["name"] for name in report["names"]] == ["Backend.forward"]
    assert (report["fork"], report["checkout"]) == (str(fork / "python/sglang"), None)
    assert snapshot(fork / ".git") == before


def test_source_tree_with_windows_line_ends(mini, fork):
    shutil.rmtree(fork / ".git")
    write_files(fork / "python/sglang", {n: t.replace("\n", "\r\n") for n, t in UPSTREAM.items()})
    assert verdicts(report_on(mini, "our fork")) == {}
    assert "scale-seq apply '" in mini.run("rebase", "--onto", fork)


def test_installed_package_with_the_stack_on_it(mini):
    package = mini.install("1.0")
    mini.run("apply", package)
    report = report_on(mini, package)
    assert all("upstream has this change" in patch["notes"][0] for patch in report["patches"])


def test_the_files_tell_which_release_it_comes_from(mini, fork):
    newer = {name: UPSTREAM[name] + "added = 1\n" for name in ("srt/pool.py", "srt/registry.py")}
    mini.support({"2.0": newer})
    assert report_on(mini, fork)["from"] == "1.0"
    write_files(fork / "python/sglang", newer)
    assert report_on(mini, fork)["from"] == "2.0"
    assert report_on(mini, fork, "--from", "1.0")["from"] == "1.0"


def test_a_kept_checkout_can_be_mended_but_not_exported(mini, fork):
    edit(fork / "python/sglang/srt/pool.py", "value 10", "value ten")
    assert "git -C mend rebase --continue" in mini.run(
        "rebase", "--onto", fork, "--dir", "mend", code=1
    )
    assert "UU python/sglang/srt/pool.py" in git(mini.root / "mend", "status", "--short")
    assert "is not a checkout" in mini.run("export", "mend", code=2)


def test_paths_that_are_no_fork(mini):
    assert "There is no sglang in" in mini.run("rebase", "--onto", "index", code=2)
    assert "not a release or a folder" in mini.run("rebase", "--onto", "./absent", code=2)

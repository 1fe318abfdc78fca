"""checkout and export, on the miniature stack."""

import shutil

import pytest

from tool.helpers import append, commit_all, edit, git, refusal, snapshot, write_files
from tool.miniature import message

SRT = "python/sglang/srt"


def refused_export(mini):
    return refusal(mini.patches, "export", mini.work, **mini.variables)


def test_commits_are_filed_by_trailer_or_subject(mini):
    listing = (mini.patches / "1.0/series").read_text()
    assert listing == "../common/model.patch\nkv-pool.patch\nregistry.patch\n"
    assert "Patch-File" not in (mini.patches / "common/model.patch").read_text()


def test_fresh_checkout_exports_the_same_bytes_whatever_the_users_git_settings(mini):
    settings = "[diff]\nnoprefix = true\ncontext = 9\n[format]\nsignoff = true\nthread = true\n"
    write_files(mini.root, {".gitconfig": settings})
    before = snapshot(mini.patches)
    mini.run("checkout", "again", HOME=mini.root)
    assert "Patch-File: 1.0/registry.patch" in git(mini.root / "again", "log", "-1")
    assert "up to date" in mini.run("export", "again", HOME=mini.root)
    assert snapshot(mini.patches) == before


def test_only_the_edited_patch_is_rewritten_and_it_applies(mini):
    append(mini.work / SRT / "scale_seq/wide.py")
    git(mini.work, "commit", "--all", "--fixup", "HEAD~2")
    assert "--autosquash" in refused_export(mini)
    git(mini.work, "rebase", "--interactive", "--autosquash", "upstream")

    before = snapshot(mini.patches)
    assert "Would write" in mini.run("export", "--check", "work", code=1)
    assert snapshot(mini.patches) == before
    mini.run("export", "work")
    assert [n for n, now in snapshot(mini.patches).items() if before[n] != now] == [
        "common/model.patch"
    ]
    package = mini.install("1.0")
    mini.run("apply", package)
    assert (package / "srt/scale_seq/wide.py").read_text().endswith("# An edit.\n")


def test_dropped_patches_are_deleted_unless_another_series_uses_them(mini):
    mini.run("rebase", "--onto", "2.0", "--wheel", mini.publish("2.0"), "--dir", "next")
    mini.run("export", "next")
    git(mini.work, "reset", "--hard", "upstream")
    mini.run("export", "work")
    assert [file.name for file in (mini.patches / "1.0").iterdir()] == ["series"]
    assert (mini.patches / "common/model.patch").exists()


def test_export_does_not_undo_another_checkouts_export(mini):
    other = shutil.copytree(mini.work, mini.root / "other")
    append(other / SRT / "registry.py")
    git(other, "commit", "--all", "--amend", "--no-edit")
    mini.run("export", other)
    assert "1.0/registry.patch changed in patches/" in refused_export(mini)
    mini.run("export", "--force", "work")
    assert "An edit" not in (mini.patches / "1.0/registry.patch").read_text()


def test_common_patch_that_only_another_checkout_changed_is_kept(mini):
    mini.run("rebase", "--onto", "2.0", "--wheel", mini.publish("2.0"), "--dir", "next")
    append(mini.work / SRT / "scale_seq/wide.py")
    git(mini.work, "commit", "--all", "--fixup", "HEAD~2")
    git(mini.work, "rebase", "--interactive", "--autosquash", "upstream")
    mini.run("export", "work")
    for _ in range(2):
        assert "Kept the newer common/model.patch" in mini.run("export", "next")
    assert "An edit" in (mini.patches / "common/model.patch").read_text()
    assert "on sglang 2.0" in mini.run("apply", mini.install("2.0"))


@pytest.mark.parametrize(
    ("file", "commit_message", "expected"),
    [
        (f"{SRT}/args.py", None, "in no commit: python/sglang/srt/args.py"),
        (f"{SRT}/args.py", message("args: x", "common/args.patch"), "changes upstream's srt/args"),
        (f"{SRT}/args.py", message("registry: again"), "Several commits"),
        (f"{SRT}/args.py", message("args: x", "1.0/args.txt"), "End its message with"),
        (f"{SRT}/args.py", "args: x\n\nWhy: a\n---\nDrop when: b", "start of the diff"),
        ("docs/new.md", message("docs: x"), "an installed sglang lacks"),
    ],
)
def test_bad_commit_leaves_the_old_files(mini, file, commit_message, expected):
    write_files(mini.work, {file: "changed = True\n"})
    if commit_message:
        commit_all(mini.work, commit_message)
    assert expected in refused_export(mini)


@pytest.mark.parametrize(
    ("text", "expected"), [("<<<<<<< HEAD\n", "conflict markers"), ("a = 1\r\n", "CRLF")]
)
def test_bad_content_is_not_exported(mini, text, expected):
    append(mini.work / SRT / "args.py", text)
    commit_all(mini.work, message("args: x"))
    assert expected in refused_export(mini)


def test_missing_header_gets_a_warning(mini):
    append(mini.work / SRT / "args.py")
    commit_all(mini.work, "args: no reason given")
    assert "1.0/args.patch lacks Why: and Drop when:" in mini.run("export", "work")


def test_export_needs_its_base_and_a_checkout(mini):
    git(mini.work, "tag", "--delete", "upstream")
    assert "refs/tags/upstream" in refused_export(mini)
    assert "is not a checkout" in mini.run("export", "index", code=2)


def test_checkout_keeps_an_existing_folder(mini):
    assert "is not empty" in refusal(mini.root, "checkout", mini.work, **mini.variables)


def test_checkout_of_an_unsupported_release(mini):
    output = refusal(mini.root, "checkout", mini.root / "new", "--sglang", "9", **mini.variables)
    assert "sglang 9 is not supported (supported: 1.0)" in output


def test_wrong_hash_is_refused_from_any_source(mini):
    wheel = mini.publish("1.0", {"srt/args.py": "altered = True\n"})
    checkout = ("checkout", mini.root / "new")
    assert "is pinned to" in refusal(mini.root, *checkout, "--wheel", wheel, **mini.variables)
    cached = mini.root / "cache" / wheel.name
    shutil.copy(wheel, cached)
    assert "Delete it" in refusal(mini.root, *checkout, **mini.variables)
    cached.unlink()
    assert "It was discarded" in refusal(mini.root, *checkout, **mini.variables)


def test_checkout_names_a_patch_that_does_not_apply(mini):
    edit(mini.patches / "1.0/registry.patch", " backend_9 = 9", " backend_9 = 99")
    output = refusal(mini.root, "checkout", mini.root / "new", **mini.variables)
    assert "1.0/registry.patch does not apply" in output


def test_series_figures(mini):
    expected = "84.6% of 13 added lines are in common/; 4 lines added or removed"
    assert expected in mini.run("status", "--series-only")
    (mini.patches / "1.0/kv-pool.patch").rename(mini.patches / "1.0/cpu-imports.patch")
    edit(mini.patches / "1.0/series", "kv-pool", "cpu-imports")
    assert "; 2 lines added or removed" in mini.run("status", "--series-only")

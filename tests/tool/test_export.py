"""checkout and export, on the miniature stack."""

import json
import shutil

import pytest

from scale_seq.git import blob_id
from scale_seq.stack.series import Stack
from tool.helpers import append, commit_all, edit, git, refusal, snapshot, write_files
from tool.miniature import drop, fold_into, message

SRT = "python/sglang/srt"
WIDE = "overlay/sglang/srt/scale_seq/model/wide.py"


def refused_export(mini):
    return refusal(mini.patches, "export", mini.work, **mini.variables)


def test_commits_are_filed_by_trailer_or_subject(mini):
    listing = (mini.patches / "1.0/series").read_text()
    assert listing == (
        "release.patch\n../core/model.patch\n../hooks/kv-pool.patch\n../hooks/registry.patch\n"
    )
    assert "Patch-File" not in (mini.patches / "core/model.patch").read_text()


def test_fresh_checkout_exports_the_same_bytes_whatever_the_users_git_settings(mini):
    settings = "[diff]\nnoprefix = true\ncontext = 9\n[format]\nsignoff = true\nthread = true\n"
    write_files(mini.root, {".gitconfig": settings})
    before = snapshot(mini.patches)
    mini.run("checkout", "again", HOME=mini.root)
    assert "Patch-File: hooks/registry.patch" in git(mini.root / "again", "log", "-1")
    assert "up to date" in mini.run("export", "again", HOME=mini.root)
    assert snapshot(mini.patches) == before


def test_only_the_edited_patch_is_rewritten_and_it_applies(mini):
    append(mini.work / SRT / "scale_seq/model/wide.py")
    git(mini.work, "commit", "--all", "--fixup", "HEAD~2")
    assert "--autosquash" in refused_export(mini)
    git(mini.work, "rebase", "--interactive", "--autosquash", "upstream")

    before = snapshot(mini.patches)
    assert "Would write" in mini.run("export", "--check", "work", code=1)
    assert snapshot(mini.patches) == before
    mini.run("export", "work")
    changed = {name for name, now in snapshot(mini.patches).items() if before[name] != now}
    assert changed == {"core/model.patch", WIDE}
    package = mini.install("1.0")
    mini.run("apply", package)
    assert (package / "srt/scale_seq/model/wide.py").read_text().endswith("# An edit.\n")


def test_patch_written_by_hand_stays_as_it_is(mini):
    patch = mini.patches / "hooks/kv-pool.patch"
    edit(patch, "@@ -8,7 +8,7 @@", "@@ -2,7 +2,7 @@")
    edit(patch, "diff --git", "---\n pool.py | 2 +-\n\ndiff --git")
    write_files(mini.patches, {"series": "# Ours.\n" + "   # Why.\n".join(mini.listing()) + "\n"})
    before = snapshot(mini.patches)
    mini.run("checkout", "again")
    assert "Patch-File: hooks/kv-pool.patch" in git(mini.root / "again", "log", "-2")
    assert "up to date" in mini.run("export", "again")
    assert snapshot(mini.patches) == before


def test_new_message_alone_is_exported(mini):
    git(mini.work, "commit", "--amend", "--message", message("registry: say it better"))
    mini.run("export", "work")
    assert "say it better" in (mini.patches / "hooks/registry.patch").read_text()


def test_moved_commit_moves_its_line(mini):
    git(mini.work, "reset", "--hard", "HEAD~2")
    git(mini.work, "cherry-pick", *git(mini.work, "rev-parse", "ORIG_HEAD", "ORIG_HEAD^").split())
    mini.run("export", "work")
    assert mini.listing() == ["hooks/registry.patch", "hooks/kv-pool.patch"]


def test_what_only_another_checkout_changed_is_kept(mini):
    other = shutil.copytree(mini.work, mini.root / "other")
    append(other / SRT / "scale_seq/model/wide.py")
    fold_into(other, "model")
    drop(other, "KV pool")
    append(other / SRT / "args.py")
    commit_all(other, message("args: add one"))
    mini.run("export", other)

    append(mini.work / SRT / "registry.py")
    fold_into(mini.work, "registry")
    for _ in range(2):
        assert f"Kept the newer hooks/args.patch, {WIDE}" in mini.run("export", "work")
    assert "up to date" in mini.run("export", other)
    assert mini.listing() == ["hooks/registry.patch", "hooks/args.patch"]
    for name in (WIDE, *mini.listing()):
        assert "An edit" in (mini.patches / name).read_text()


@pytest.mark.parametrize("ours", ["edit", "drop"])
def test_export_does_not_undo_another_checkouts_export(mini, ours):
    other = shutil.copytree(mini.work, mini.root / "other")
    append(other / SRT / "registry.py")
    fold_into(other, "registry")
    mini.run("export", other)
    if ours == "edit":
        append(mini.work / SRT / "registry.py", "# Ours.\n")
        fold_into(mini.work, "registry")
    else:
        drop(mini.work, "registry")
    assert "hooks/registry.patch changed in patches/" in refused_export(mini)
    mini.run("export", "--force", "work")
    registry = mini.applied("1.0", "srt/registry.py")
    assert registry == (mini.work / SRT / "registry.py").read_text()


def test_export_after_patches_were_reset_names_the_way_to_write_again(mini):
    before = shutil.copytree(mini.patches, mini.root / "before")
    append(mini.work / SRT / "args.py")
    commit_all(mini.work, message("args: add one"))
    mini.run("export", "work")
    shutil.rmtree(mini.patches)
    before.rename(mini.patches)
    output = mini.run("export", "work")
    assert "Left out hooks/args.patch" in output and "--force puts it back" in output
    mini.run("export", "--force", "work")
    assert mini.listing()[-1] == "hooks/args.patch"


def test_file_in_no_series_is_not_overwritten(mini):
    write_files(mini.patches, {"hooks/args.patch": "Half written.\n"})
    append(mini.work / SRT / "args.py")
    commit_all(mini.work, message("args: x"))
    assert "hooks/args.patch is in patches/ but in no series" in refused_export(mini)


def test_regenerate_follows_an_edit_by_hand(mini):
    edit(mini.patches / "series", "hooks/kv-pool.patch\n", "")
    edit(mini.patches / WIDE, "only_ours", "ours_alone")
    before = snapshot(mini.patches)
    assert "Would write" in mini.run("export", "--regenerate", "--check", code=1)
    assert snapshot(mini.patches) == before
    mini.run("export", "--regenerate")
    assert "kv-pool" not in (mini.patches / "1.0/series").read_text()
    assert "up to date" in mini.run("export", "--regenerate", "--check")
    wide = mini.applied("1.0", "srt/scale_seq/model/wide.py").encode()
    assert Stack(mini.patches).series("1.0").patched_blobs[
        "srt/scale_seq/model/wide.py"
    ] == blob_id(wide)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("<<<<<<< HEAD", "Line 3 of"),
        ("hooks/other.patch  1.0 and later", "Line 3 of"),
        ("../../other.patch", "Line 3 of"),
        ("hooks/other.patch  >=10", "Line 3 of"),
        ("hooks/other-1.0.patch  ==1.00.1", "holds none of the supported releases (1.0)"),
        ("core/model.patch", "generated from the overlay"),
        ("hooks/registry.patch  <2.0", "lists hooks/registry.patch twice"),
        ("hooks/other.patch", "other.patch is missing"),
    ],
)
def test_bad_line_in_the_series_is_named(mini, line, expected):
    append(mini.patches / "series", f"{line}\n")
    assert expected in refusal(mini.patches, "export", "--regenerate", **mini.variables)


@pytest.mark.parametrize(
    ("file", "commit_message", "expected"),
    [
        (f"{SRT}/args.py", None, "in no commit: python/sglang/srt/args.py"),
        (f"{SRT}/args.py", message("args: x", "core/args.patch"), "changes upstream's srt/args"),
        (f"{SRT}/args.py", message("registry: again"), "Several commits"),
        (f"{SRT}/args.py", message("args: x", "1.0/args.txt"), "End its message with"),
        (f"{SRT}/args.py", "args: x\n\nWhy: a\n---\nDrop when: b", "start of the diff"),
        (f"{SRT}/args.py", message("args: x", "fix/args.patch"), "End its message with"),
        (f"{SRT}/args.py", "args: x\n\nReleases: >=2.0", "holds this checkout's release"),
        (f"{SRT}/args.py", "args: x\n\nReleases: newer ones", "must be a range"),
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
    assert "hooks/args.patch lacks Why: and Drop when:" in mini.run("export", "work")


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
    edit(mini.patches / "hooks/registry.patch", " backend_9 = 9", " backend_9 = 99")
    output = refusal(mini.root, "checkout", mini.root / "new", **mini.variables)
    assert "hooks/registry.patch does not apply" in output


def test_series_figures(mini):
    assert "2 from hooks/ (at most 12), 0 from fixes/" in mini.run("status", "--series-only")
    assert "hunks" not in mini.run("status", mini.install("1.0"))
    (mini.patches / "fixes").mkdir()
    (mini.patches / "hooks/kv-pool.patch").rename(mini.patches / "fixes/kv-pool.patch")
    edit(mini.patches / "series", "hooks/kv-pool", "fixes/kv-pool")
    figures = json.loads(mini.run("status", "--series-only", "--json"))["series"]["1.0"]
    assert (figures["num_hook_hunks"], figures["num_fix_hunks"]) == (1, 1)

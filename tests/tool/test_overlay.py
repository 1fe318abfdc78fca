"""The overlay is the source of the core patches, on the miniature stack."""

import json
import shutil

from tool.helpers import append, commit_all, edit, git, refusal, write_files
from tool.miniature import drop, fold_into, message

OURS = "srt/scale_seq"


def overlay(mini):
    return mini.patches / "overlay/sglang" / OURS


def checked_out(mini):
    return mini.work / "python/sglang" / OURS


def test_edit_is_applied_without_an_export_and_leaves_the_patches_stale(mini):
    append(overlay(mini) / "model/wide.py")
    assert mini.applied("1.0", f"{OURS}/model/wide.py").endswith("# An edit.\n")
    assert "core/model.patch" in mini.run("export", "--regenerate", "--check", code=1)


def test_git_am_of_the_generated_patches_gives_the_overlay(mini):
    files = {
        "new/__init__.py": '"""It is new.\n\nDrop when: it is old.\n"""\n',
        "new/empty.py": "",
        "new/no newline.txt": "naïve",
        "top.py": "x = 1\n\n",
    }
    leftovers = dict.fromkeys(("new/.a.swp", "top.py~", "__pycache__/top.pyc"), "x")
    write_files(overlay(mini), files | leftovers | {"crlf.py": "a = 1\r\n"})
    shutil.rmtree(overlay(mini) / "model")
    mini.run("export", "--regenerate")
    assert {file.name for file in mini.patches.glob("core/*")} == {"base.patch", "new.patch"}
    header = (mini.patches / "core/new.patch").read_text()
    assert "Why: It is new.\n\nDrop when: it is old.\n\ndiff" in header

    git(mini.work, "reset", "--hard", "upstream")
    listing = mini.patches / "1.0/series"
    git(mini.work, "am", *(listing.parent / name for name in listing.read_text().split()))
    for name, text in (files | {"crlf.py": "a = 1\n"}).items():
        assert (checked_out(mini) / name).read_bytes() == text.encode()
        assert mini.applied("1.0", f"{OURS}/{name}") == text
    assert not any((checked_out(mini) / name).exists() for name in leftovers)


def test_plain_commit_in_a_checkout_reaches_the_overlay_again_and_again(mini):
    for text in ("# One.\n", "# Two.\n"):
        append(checked_out(mini) / "model/wide.py", text)
        write_files(checked_out(mini), {"other/file.py": text})
        commit_all(mini.work, "an edit")
        mini.run("export", "work")
        assert (overlay(mini) / "model/wide.py").read_text().endswith(text)
        assert (overlay(mini) / "other/file.py").read_text() == text
    assert mini.listing() == ["hooks/kv-pool.patch", "hooks/registry.patch"]


def test_dropped_commit_takes_its_files(mini):
    drop(mini.work, "model")
    mini.run("export", "work")
    assert not [*mini.patches.glob("core/*"), *mini.patches.rglob("wide.py")]


def test_file_that_changed_in_both_places_is_not_overwritten(mini):
    append(overlay(mini) / "model/wide.py", "# In the overlay.\n")
    append(checked_out(mini) / "model/wide.py")
    fold_into(mini.work, "model")
    assert "wide.py changed in patches/" in refusal(
        mini.root, "export", mini.work, **mini.variables
    )
    mini.run("export", "--force", "work")
    assert "In the overlay" not in (overlay(mini) / "model/wide.py").read_text()


def test_overlay_takes_no_range(mini):
    append(checked_out(mini) / "model/wide.py")
    commit_all(mini.work, "an edit\n\nReleases: >=1.0")
    assert "serves every release" in refusal(mini.root, "export", mini.work, **mini.variables)


def test_stack_that_lists_its_core_patches_applies_and_exports(mini):
    shutil.rmtree(mini.patches / "overlay")
    edit(mini.patches / "series", "hooks/kv-pool", "core/model.patch\nhooks/kv-pool")
    append(checked_out(mini) / "model/wide.py")
    fold_into(mini.work, "model")
    mini.run("export", "--force", "work")
    assert mini.applied("1.0", f"{OURS}/model/wide.py").endswith("# An edit.\n")
    write_files(checked_out(mini), {"model/more.py": "x = 1\n"})
    commit_all(mini.work, message("more: add it"))
    assert "take the place of" in refusal(mini.root, "export", mini.work, **mini.variables)


def test_checkout_of_the_first_version_is_left_as_it_is(mini):
    (mini.work / ".git/scale-seq.json").write_text(json.dumps({"format": 1}))
    assert "git format-patch" in refusal(mini.root, "export", mini.work, **mini.variables)

"""What an export from one release's checkout does to the other releases."""

import itertools
import shutil

import pytest

from scale_seq.stack.listing import range_of, selected
from tool.helpers import append, commit_all, edit, git, refusal, snapshot
from tool.miniature import UPSTREAM, Miniature, drop, fold_into, message

SRT = "python/sglang/srt"
POOL = UPSTREAM["srt/pool.py"]
SHIFTED = {"srt/pool.py": "import os\n" + POOL}
OTHER_END = {"srt/pool.py": POOL.replace("value 18", "value eighteen"), "srt/args.py": "a = 1\n"}
OTHER_CONTEXT = {"srt/pool.py": POOL.replace("value 8", "value eight")}
SHARED = ["hooks/kv-pool.patch", "hooks/registry.patch"]


@pytest.fixture(scope="module")
def built_trio(built_miniature, tmp_path_factory):
    trio = Miniature(shutil.copytree(built_miniature.root, tmp_path_factory.mktemp("trio") / "x"))
    trio.support({"2.0": SHIFTED, "3.0": OTHER_END})
    trio.run("checkout", "work-2", "--sglang", "2.0")
    trio.run("checkout", "work-3", "--sglang", "3.0")
    return trio


@pytest.fixture
def trio(built_trio, tmp_path):
    """Releases 1.0, 2.0 and 3.0 on the same patches, with a checkout of each."""
    return Miniature(shutil.copytree(built_trio.root, tmp_path / "a project"))


def export(trio, checkout):
    """Export, and check that doing so again changes nothing."""
    output = trio.run("export", checkout)
    assert "up to date" in trio.run("export", "--check", checkout)
    return output


def add_release(trio, version, changes):
    wheel = trio.publish(version, changes)
    trio.run("rebase", "--onto", version, "--wheel", wheel, "--dir", version)
    return trio.root / version


def test_patch_at_another_offset_is_unchanged(trio):
    assert "up to date" in trio.run("export", "--check", "work-2")


def test_changed_hook_reaches_every_release(trio):
    edit(trio.root / "work-2" / SRT / "pool.py", "'scale_seq'", "'scale_seq, wider'")
    fold_into(trio.root / "work-2", "KV pool")
    assert "sglang 1.0, 3.0 also use hooks/kv-pool.patch" in export(trio, "work-2")
    assert trio.listing() == SHARED
    assert "wider" in trio.applied("3.0", "srt/pool.py")
    assert "Kept the newer hooks/kv-pool.patch" in export(trio, "work")


def test_old_text_stays_where_the_new_does_not_apply(trio):
    old = (trio.patches / "hooks/kv-pool.patch").read_bytes()
    for file, topic in (("pool.py", "KV pool"), ("registry.py", "registry")):
        append(trio.work / SRT / file)
        fold_into(trio.work, topic)
    assert "hooks/kv-pool-3.0.patch keeps the old text for sglang 3.0" in export(trio, "work")
    assert trio.listing() == [
        "hooks/kv-pool.patch  <3.0",
        "hooks/kv-pool-3.0.patch  >=3.0",
        "hooks/registry.patch",
    ]
    assert (trio.patches / "hooks/kv-pool-3.0.patch").read_bytes() == old
    assert "An edit" in trio.applied("2.0", "srt/pool.py")

    # A checkout from before the split knows the variant by its old name.
    edit(trio.root / "work-3" / SRT / "pool.py", "'scale_seq'", "'scale_seq, wider'")
    fold_into(trio.root / "work-3", "KV pool")
    assert "other variants are unchanged: hooks/kv-pool.patch" in export(trio, "work-3")
    assert "wider" in (trio.patches / "hooks/kv-pool-3.0.patch").read_text()


def test_dropped_commit_narrows_the_range_until_the_file_goes(trio):
    for checkout, left in (("work-2", ["!=2.0"]), ("work-3", ["<2.0"]), ("work", [])):
        drop(trio.root / checkout, "KV pool")
        export(trio, checkout)
        assert trio.listing()[:-1] == [f"hooks/kv-pool.patch  {range_}" for range_ in left]
    assert not (trio.patches / "hooks/kv-pool.patch").exists()


def test_core_is_the_same_on_every_release(trio):
    git(trio.work, "mv", f"{SRT}/scale_seq/model/wide.py", f"{SRT}/scale_seq/wider.py")
    fold_into(trio.work, "model")
    for wheel in (trio.root / "cache").iterdir():
        wheel.unlink()
    assert "Downloading" not in export(trio, "work")
    assert "class Wide" in trio.applied("3.0", "srt/scale_seq/wider.py")
    drop(trio.work, "model")
    export(trio, "work")
    assert trio.listing() == SHARED


def test_new_patch_holds_for_its_release_and_widens_when_added_again(trio):
    for checkout, lines in (
        ("work", ["fixes/args.patch  <2.0"]),
        ("work-2", ["fixes/args.patch  <3.0"]),
        ("work-3", ["fixes/args.patch  <3.0", "fixes/args-3.0.patch  >=3.0"]),
    ):
        append(trio.root / checkout / SRT / "args.py")
        commit_all(trio.root / checkout, message("args: mend", "fixes/args.patch"))
        export(trio, checkout)
        assert trio.listing() == SHARED + lines


def test_releases_line_sets_the_range(trio):
    append(trio.work / SRT / "args.py")
    commit_all(trio.work, message("args: add one") + "\n\nReleases: all")
    output = refusal(trio.patches, "export", trio.work, **trio.variables)
    assert "hooks/args.patch does not apply to sglang 3.0" in output and "Leave 3.0 out" in output
    for range_ in ("<=2.0", "==1.0"):
        text = message("args: add one") + f"\n\nReleases: {range_}"
        git(trio.work, "commit", "--amend", "--message", text)
        export(trio, "work")
        assert trio.listing()[-1] == f"hooks/args.patch  {range_}"
    assert "Releases" not in (trio.patches / "hooks/args.patch").read_text()


def test_new_releases_get_a_variant_or_share_one_and_change_no_other(trio):
    before = snapshot(trio.patches)
    export(trio, add_release(trio, "1.5", OTHER_CONTEXT))
    assert trio.listing()[:2] == [
        "hooks/kv-pool.patch  !=1.5",
        "hooks/kv-pool-1.5.patch  >=1.5,<2.0",
    ]
    export(trio, add_release(trio, "4.0", OTHER_CONTEXT))
    assert trio.listing() == [
        "hooks/kv-pool.patch  !=1.5,<4.0",
        "hooks/kv-pool-1.5.patch  >=1.5,!=2.0,!=3.0",
        "hooks/registry.patch",
    ]
    after = snapshot(trio.patches)
    assert {name for name in before if after[name] != before[name]} == {"series", "releases.toml"}
    assert "'scale_seq'" in trio.applied("4.0", "srt/pool.py")
    assert 'RELEASE = "1.5"' in trio.applied("1.5", "srt/scale_seq/compat/release.py")


def test_new_release_keeps_its_edits_and_drops_to_itself(trio):
    checkout = add_release(trio, "4.0", {})
    append(checkout / SRT / "registry.py")
    fold_into(checkout, "registry")
    drop(checkout, "KV pool")
    export(trio, checkout)
    assert trio.listing() == [
        "hooks/kv-pool.patch  <4.0",
        "hooks/registry.patch  <4.0",
        "hooks/registry-4.0.patch  >=4.0",
    ]


def test_every_choice_of_releases_has_a_range():
    supported = ["0.5.9", "0.5.17", "0.5.17.post1", "1.0.1rc1", "1.0.1", "1.1"]
    for size in range(1, len(supported) + 1):
        for chosen in itertools.combinations(supported, size):
            specifiers = range_of(chosen, supported)
            assert selected(specifiers, supported) == set(chosen)
            assert bool(selected(specifiers, ["2.0"])) == ("1.1" in chosen)

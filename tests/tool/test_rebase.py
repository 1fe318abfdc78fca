"""rebase, on miniature releases that each change upstream in a known way."""

import ast
import json

import pytest

from scale_seq.rebase.calls import calls_still_fit
from tool.helpers import commit_all, edit, git, refusal, snapshot
from tool.miniature import UPSTREAM, message

LAYERS = UPSTREAM["srt/layers.py"]
WITHOUT_ROTATE = LAYERS[LAYERS.index("class Base") :]
ASSEMBLED_ARGS = """\
class Schedule:
    chunk_size: int = 8

class Args: ...

PARTS = [Schedule]
Args = assemble(Args, PARTS)
"""


def changed(path, old, new):
    assert old in UPSTREAM[path]
    return {path: UPSTREAM[path].replace(old, new)}


def rebase(mini, changes, code, requires=()):
    wheel = mini.publish("2.0", changes, requires)
    return mini.run("rebase", "--onto", "2.0", "--wheel", wheel, "--markdown", "out.md", code=code)


def test_latest_is_downloaded_and_patches_are_untouched(mini):
    mini.publish("1.5")
    mini.publish("2.0")
    before = snapshot(mini.patches)
    output = mini.run("rebase", "--onto", "latest")
    assert "from sglang 1.0 onto 2.0: 4 clean, 0 merged, 0 in conflict" in output
    assert snapshot(mini.patches) == before


def test_release_that_does_not_exist(mini):
    assert "could not download sglang==7.0" in mini.run("rebase", "--onto", "7.0", code=2)
    assert "is not a release" in mini.run("rebase", "--onto", "newest", code=2)


def test_every_patch_gets_a_verdict_even_after_a_conflict(mini):
    changes = changed("srt/pool.py", "value 10", "value ten")
    changes |= changed("srt/registry.py", "backend_8 = 8", "backend_8 = 88")
    output = rebase(mini, changes, code=1)
    assert "clean     core/model.patch" in output
    assert "conflict  hooks/kv-pool.patch\n            srt/pool.py\n" in output
    assert "merged    hooks/registry.patch\n            Drop when: the test is gone.\n" in output
    row = "| `hooks/kv-pool.patch` | conflict | srt/pool.py<br>Drop when: the test is gone. |"
    assert row in (mini.root / "out.md").read_text()


def test_renamed_file_is_followed(mini):
    output = rebase(mini, {"srt/pool.py": None, "srt/kv.py": UPSTREAM["srt/pool.py"]}, code=0)
    assert "followed a rename to srt/kv.py" in output


def test_conflict_says_where_the_code_went(mini):
    changes = {
        "srt/pool.py": None,
        "srt/args.py": UPSTREAM["srt/args.py"] + UPSTREAM["srt/pool.py"],
    }
    output = rebase(mini, changes, code=1)
    assert "srt/pool.py was removed upstream" in output and "are now in srt/args.py" in output


def test_one_line_that_is_nowhere_else_shows_where_the_code_went(mini):
    """Upstream has rewritten the rest, and the old file lives on."""
    changes = {
        "srt/pool.py": "import sglang\n",
        "srt/steps.py": "size = 1\n" * 6 + "pool_setting_number_11 = 'the value 11'\n",
    }
    assert "are now in srt/steps.py:7)" in rebase(mini, changes, code=1)


def test_conflict_in_a_renamed_file(mini):
    moved = UPSTREAM["srt/pool.py"].replace("value 10", "value ten")
    output = rebase(mini, {"srt/pool.py": None, "srt/kv.py": moved}, code=1)
    assert "srt/kv.py, as upstream has renamed it" in output


def test_changed_requirements_are_listed_and_kernels_pinned(mini):
    requires = ['sgl-fa3==0.1; sys_platform == "linux"', 'pytest; extra == "test"']
    output = rebase(mini, {}, code=0, requires=requires)
    assert "Requirements:\n  torch==1.0 is now ==2.0\n  added: sgl-fa3\n" in output
    assert "- added: sgl-fa3" in (mini.root / "out.md").read_text()
    mini.run("export", "build/rebase-2.0")
    assert '"sgl-fa3==0.1"' in (mini.patches / "releases.toml").read_text()


def test_a_new_optional_parameter_needs_no_work(mini):
    output = rebase(mini, changed("srt/layers.py", "x, positions", "x, positions, base=0"), code=0)
    assert "optional  rotate: signature gained (base=)" in output


@pytest.mark.parametrize(
    ("new_parameters", "source", "fits"),
    [
        ("size, bias=0, rank=0, group=0", "make(1, 2, 3)", True),
        ("size, bias=0, *, group=0", "make(1, bias=2, **options)", True),
        ("size, group=0, bias=0, rank=0", "make(1, bias=2)", True),
        ("size, group=0, bias=0, rank=0", "make(1); make(1, 2)", False),
        ("size, group=0, bias=0, rank=0", "make(*sizes)", False),
        ("size, group=0, bias=0, rank=0", "later = make", False),
        ("size, bias=0", "make(1, rank=2)", False),
        ("size, bias=0", "make(1, **{'rank': 2})", False),
        ("size, bias=0", "make(1, 2, 3)", False),
        ("size, *, bias=0, rank=0", "make(1, 2)", False),
        ("size, bias=0, rank=0, *, group", "make(1)", False),
        ("size, bias, rank=0", "make(1)", False),
    ],
)
def test_which_calls_still_fit(new_parameters, source, fits):
    old, new = ["size", "bias=", "rank="], new_parameters.replace("=0", "=").split(", ")
    assert calls_still_fit(ast.parse(source), "make", old, new) == fits


def test_change_that_upstream_took_is_dropped(mini):
    output = rebase(mini, changed("srt/pool.py", "'the value 10'", "'scale_seq'"), code=0)
    assert "upstream has this change" in output
    mini.run("export", "build/rebase-2.0")
    assert "kv-pool" not in (mini.patches / "2.0/series").read_text()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"srt/layers.py": WITHOUT_ROTATE}, ["broken    sglang.srt.layers.rotate: gone"]),
        (
            {"srt/layers.py": None, "srt/nn/ops.py": LAYERS.replace("q, k", "q, k, v")},
            [
                "broken    sglang.srt.layers.Backend: moved to sglang.srt.nn.ops",
                "broken    sglang.srt.layers.rotate: moved to sglang.srt.nn.ops",
                "changed   Backend.forward: signature gained (v)",
            ],
        ),
        (
            changed("srt/layers.py", "x, positions", "x, offset=0"),
            ["changed   rotate: signature gained (offset=) and lost (positions)"],
        ),
        (
            changed("srt/layers.py", "q, k", "k, q"),
            ["changed   Backend.forward: signature reordered to (self, k, q)"],
        ),
        (
            changed("srt/layers.py", "q, k", "q, k, out=None"),
            ["changed   Backend.forward: signature gained (out=)"],
        ),
        (
            changed("srt/layers.py", "def forward", "def run"),
            ["changed   Backend.forward: no longer on Backend"],
        ),
        (
            changed("srt/layers.py", "def reset(self)", "def reset(self, *, hard)"),
            ["changed   Base.reset: signature gained (*, hard)"],
        ),
        (
            changed("srt/layers.py", "self.page_size", "self.block_size"),
            ["changed   Backend.page_size: no longer on Backend"],
        ),
        (
            changed("srt/args.py", "chunk_size", "chunk"),
            ["changed   Args.chunk_size: no longer on Args"],
        ),
        (
            {"srt/layers.py": WITHOUT_ROTATE + "def __getattr__(name): ...\n"},
            ["broken    sglang.srt.layers.rotate: gone"],
        ),
        ({"srt/args.py": ASSEMBLED_ARGS}, []),
        ({"srt/args.py": "Args, Other = make_classes()\n"}, []),
        (changed("srt/layers.py", "runner):\n", "runner): ...\n\n    def setup(self):\n"), []),
        ({"srt/layers.py": "from .ops import Backend, rotate\n", "srt/ops.py": LAYERS}, []),
        ({"srt/layers.py": "from sglang.srt.ops import *\n", "srt/ops.py": LAYERS}, []),
        (changed("srt/layers.py", "x, positions", "x: int, positions: int"), []),
    ],
)
def test_names_that_a_clean_merge_hides(mini, changes, expected):
    output = rebase(mini, changes, code=1 if expected else 0)
    assert "4 clean" in output
    assert [
        line for line in output.splitlines() if line.startswith(("broken", "changed"))
    ] == expected


def test_finishing_a_rebase_adds_a_release_that_apply_picks(mini):
    changes = changed("srt/pool.py", "value 10", "value ten")
    changes |= {"srt/layers.py": WITHOUT_ROTATE, "srt/rope.py": "def rotate(x, positions): ...\n"}
    output = rebase(mini, changes, code=1)
    assert "git -C build/rebase-2.0 rebase --continue" in output
    work = mini.root / "build/rebase-2.0"
    assert "rebase is under way" in refusal(mini.patches, "export", work, **mini.variables)

    git(work, "checkout", "--theirs", "python/sglang/srt/pool.py")
    git(work, "add", "--all")
    git(work, "rebase", "--continue")
    assert "moved to sglang.srt.rope" in mini.run("rebase", "--recheck", work, code=1)
    edit(
        work / "python/sglang/srt/scale_seq/model/wide.py",
        "Backend, rotate",
        "Backend\nfrom sglang.srt.rope import rotate",
    )
    assert "No upstream name" in mini.run("rebase", "--recheck", work)
    git(work, "commit", "--all", "--fixup", "HEAD^{/^model}")
    git(work, "rebase", "--interactive", "--autosquash", "upstream")
    assert "sglang 1.0 also uses core/model.patch" in mini.run("export", work)

    assert '"torch==2.0"' in (mini.patches / "releases.toml").read_text()
    for version in ("1.0", "2.0"):
        assert f"on sglang {version}" in mini.run("apply", mini.install(version))
    mini.run("checkout", "fresh", "--sglang", "2.0")
    assert "up to date" in mini.run("export", "--check", "fresh")


def test_checkout_is_whole_and_says_its_own_release(mini):
    rebase(mini, {}, code=0)
    work = mini.root / "build/rebase-2.0"
    srt = work / "python/sglang/srt"
    assert 'RELEASE = "2.0"' in (srt / "scale_seq/compat/release.py").read_text()
    assert (srt / "layers.py").read_text() == LAYERS
    assert git(work, "status", "--short", "--branch") == "## scale-seq"


def test_json_has_the_report_and_the_same_exit_code(mini):
    changes = changed("srt/pool.py", "value 10", "value ten") | {"srt/layers.py": WITHOUT_ROTATE}
    wheel = mini.publish("2.0", changes)
    report = json.loads(mini.run("rebase", "--onto", "2.0", "--wheel", wheel, "--json", code=1))
    assert (report["from"], report["onto"], report["needs_work"]) == ("1.0", "2.0", True)
    assert [p["name"] for p in report["patches"] if p["verdict"] == "conflict"] == [
        "hooks/kv-pool.patch"
    ]
    assert [(n["name"], n["result"], n["line"]) for n in report["names"]] == [
        ("sglang.srt.layers.rotate", "broken", 2)
    ]
    assert report["requirements"] == ["torch==1.0 is now ==2.0"]


def test_a_later_release_lends_its_variant_and_names_its_other_patches(mini):
    changes = changed("srt/pool.py", "value 10", "value ten")
    rebase(mini, changes, code=1)
    work = mini.root / "build/rebase-2.0"
    git(work, "checkout", "--theirs", "python/sglang/srt/pool.py")
    git(work, "add", "--all")
    git(work, "rebase", "--continue")
    edit(work / "python/sglang/srt/args.py", "= 8", "= 16")
    commit_all(work, message("chunks: enlarge them", "fixes/chunks.patch"))
    mini.run("export", work)

    output = mini.run("rebase", "--onto", "1.5", "--wheel", mini.publish("1.5", changes))
    assert "from sglang 1.0 onto 1.5: 4 clean" in output
    assert "hooks/kv-pool-2.0.patch\n            in place of hooks/kv-pool.patch" in output
    assert "a later release has them and they apply: fixes/chunks.patch" in output
    mini.run("export", "build/rebase-1.5")
    assert len(list(mini.patches.glob("hooks/kv-pool*"))) == 2
    assert "'scale_seq'" in mini.applied("1.5", "srt/pool.py")


def test_a_release_between_two_goes_by_the_ranges_that_name_it(mini):
    rebase(mini, {}, code=0)
    mini.run("export", "build/rebase-2.0")
    edit(mini.patches / "series", "hooks/kv-pool.patch", "hooks/kv-pool.patch  !=1.5")
    wheel = mini.publish("1.5", changed("srt/pool.py", "value 10", "value ten"))
    output = mini.run("rebase", "--onto", "1.5", "--wheel", wheel)
    assert "hooks/kv-pool.patch\n            left out, as its range says" in output

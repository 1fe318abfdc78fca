"""rebase checks the hook table's rows, and follows the `within` branches of the new release."""

import ast
import json

import pytest

from scale_seq.rebase.branches import OnRelease
from tool.helpers import commit_all, edit, write_files
from tool.miniature import message

STEPS = """\
class Runner:
    async def step(self, batch, /, size=1, *, wait=False, **options): ...

def launch(*parts, check): ...
"""
TABLE = """\
from typing import NamedTuple


class Hook(NamedTuple):
    target: str
    function: str
    releases: dict[str, str]


HOOKS = (
    Hook("sglang.srt.steps:Runner.step", "a:b", {"": "self, batch, size, *, wait, **options"}),
    Hook("sglang.srt.steps:launch", "a:c", {"<3.0": "*parts, check"}),
    Hook("sglang.srt.steps:retired", "a:d", {"<1.0": "x"}),
    Hook("sglang.srt.steps:renamed", "a:b", {"<2.0": "x"}),
    Hook("sglang.srt.steps:Runner.step", "old:e", {"<2.0": "self"}),
)
"""
COMPAT = """\
from sglang.srt.scale_seq.compat.releases import within

if within(">=3.0"):
    from sglang.srt.newest import turn
elif within(">=2.0"):
    from sglang.srt.newer import turn
else:
    from sglang.srt.older import turn
"""
TURN = "def turn(x): ...\n"


def add_to_core(mini, files):
    write_files(mini.work / "python/sglang/srt/scale_seq", files)
    commit_all(mini.work, message("joint: meet sglang", "core/installer.patch"))
    mini.run("export", "work")


def rebase(mini, files, code, version="2.0"):
    wheel = mini.publish(version, files)
    return mini.run("rebase", "--onto", version, "--wheel", wheel, code=code)


@pytest.fixture
def hooked(mini):
    add_to_core(mini, {"hooks.py": TABLE, "old.py": "from sglang.srt.steps import renamed\n"})
    return mini


def test_rows_that_fit_or_have_an_heir_need_no_work_nor_do_the_old_rows_modules(hooked):
    assert "hook rows that do not fit: 0" in rebase(hooked, {"srt/steps.py": STEPS}, code=0)


def test_a_target_that_is_inherited_or_imported_is_missing_and_its_place_is_named(hooked):
    heir = "from sglang.srt import base\nfrom .base import launch\nclass Runner(base.Runner): ...\n"
    output = rebase(hooked, {"srt/steps.py": heir, "srt/base.py": STEPS}, code=1)
    assert "missing   sglang.srt.steps:Runner.step\n" in output
    assert "found sglang.srt.base:Runner.step(self, batch, size, *, wait, **options)" in output
    assert "found sglang.srt.base:launch(*parts, check)" in output


def test_a_row_that_ends_before_the_new_release_is_named_once(hooked):
    output = rebase(hooked, {"srt/steps.py": STEPS}, code=1, version="3.0")
    assert "uncovered sglang.srt.steps:launch\n" in output
    assert "takes (*parts, check), and the row does not cover 3.0" in output
    assert "retired" not in output
    hooked.run("rebase", "--recheck", "build/rebase-3.0")


def test_a_changed_row_is_work_until_the_table_is_edited(hooked):
    output = rebase(hooked, {"srt/steps.py": STEPS.replace("check", "check, dry=False")}, code=1)
    assert "takes (*parts, check, dry), and the row says (*parts, check)" in output

    recheck = ("rebase", "--recheck", "build/rebase-2.0")
    report = json.loads(hooked.run(*recheck, "--json", code=1))
    assert [(h["target"], h["found"], h["result"]) for h in report["hooks"]] == [
        ("sglang.srt.steps:launch", "*parts, check, dry", "changed")
    ]
    assert "patches" not in report

    table = hooked.root / "build/rebase-2.0/python/sglang/srt/scale_seq/hooks.py"
    edit(table, '{"<3.0": ', '{">=2.0": "*parts, check, dry", "<2.0": ')
    output = hooked.run(*recheck, "--markdown", "again.md")
    for text in (output, (hooked.root / "again.md").read_text()):
        assert "hook rows that do not fit: 0" in text and ".patch" not in text

    uses_old = table.with_name("user.py")
    uses_old.write_text("from sglang.srt.scale_seq import old\n")
    assert "broken    sglang.srt.steps.renamed" in hooked.run(*recheck, code=1)
    uses_old.write_text("(")
    assert "user.py does not parse at line 1" in hooked.run(*recheck, code=2)
    edit(table, "HOOKS = (", "ROWS = (")
    assert "gives no HOOKS" in hooked.run(*recheck, code=2)


def test_only_the_new_releases_branch_must_import(mini):
    add_to_core(mini, {"compat/releases.py": "def within(s): ...\n", "compat/turn.py": COMPAT})
    rebase(mini, {"srt/newer.py": TURN}, code=0)
    output = rebase(mini, {"srt/newer.py": TURN}, code=1, version="3.0")
    assert [line for line in output.splitlines() if line.startswith("broken")] == [
        "broken    sglang.srt.newest.turn: moved to sglang.srt.newer"
    ]


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ("x = a if within('<2') else b", "x = b"),
        ("if not releases.within('<2'): a", "a"),
        ("if within('<2') and on_gpu: a\nelse: b", "b"),
        ("if within('>=2') and on_gpu: a", "if within('>=2') and on_gpu: a"),
        ("if within('<1') or within('==2.0'): a", "a"),
        ("def f():\n    if within('<2'): a", "def f(): pass"),
        ("if TYPE_CHECKING:\n    if within('<2'): a", "if TYPE_CHECKING: pass"),
    ],
)
def test_branches_on_release_2(source, kept):
    assert ast.unparse(OnRelease("2.0").visit(ast.parse(source))) == ast.unparse(ast.parse(kept))

"""`make adopt` on miniature releases.

git, export, `apply` and pytest are real. The resolver and the environment, which would download
torch, are stood in for.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from devtools.adopt import __main__ as command
from devtools.adopt import adoption
from devtools.adopt.page import Page
from devtools.project import SetupError
from tool.helpers import append, edit, environment, git, snapshot, write_files
from tool.miniature import UPSTREAM, Miniature, fold_into

SHORT_SET = """\
import pytest

@pytest.mark.short
def test_pool():
    from sglang.srt import pool
    from sglang.srt.scale_seq.model import wide

    assert pool.pool_setting_number_10 == "scale_seq"
    assert wide.rotate(1, 0) == 1
"""
IN_CONFLICT = {"srt/pool.py": UPSTREAM["srt/pool.py"].replace("value 10", "value ten")}
OTHER_BEHAVIOUR = {"srt/layers.py": UPSTREAM["srt/layers.py"].replace("return x", "return -x")}


class Project(Miniature):
    def adopt(self, onto, code, *options):
        arguments = ["--onto", onto, "--report", str(self.root / "report.md"), *options]
        result = CliRunner().invoke(command.main, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stdout

    def tracked(self):
        return snapshot(self.patches), snapshot(self.root / "requirements")

    def pin_release(self, wheel, folder, neighbour):
        write_files(folder, {"cpu.in": f"torch=={wheel.name.split('-')[1]}\n"})
        self.lock_release("", folder, neighbour=neighbour)

    def lock_release(self, _release, folder, neighbour):
        assert neighbour.is_dir()
        shutil.copy(folder / "cpu.in", folder / "cpu.txt")

    def server_venv(self, release, _device, locks, patches):
        assert (locks / "cpu.txt").exists()
        shutil.rmtree(self.root / f"site-{release}", ignore_errors=True)
        package = self.install(release)
        self.run("apply", "--patches", patches, package)
        variables = environment(PYTHONPATH=package.parent, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
        return SimpleNamespace(bin=Path(sys.executable).parent, environment=lambda: variables)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("adopt"))
    project.build()
    files = {
        "pyproject.toml": '[tool.pytest.ini_options]\ntestpaths = ["tests"]\nmarkers = ["short"]\n',
        "requirements/1.0/cpu.in": "torch==1.0\n",
        "tests/test_short.py": SHORT_SET,
    }
    write_files(project.root, files)
    return project


@pytest.fixture
def project(built, tmp_path, monkeypatch):
    project = Project(shutil.copytree(built.root, tmp_path / "a project"))
    monkeypatch.setattr(command, "ROOT", project.root)
    for name in ("pin_release", "lock_release", "server_venv"):
        monkeypatch.setattr(adoption, name, getattr(project, name))
    for name, value in project.variables.items():
        monkeypatch.setenv(name, str(value))
    return project


def test_the_newest_release_and_then_one_between(project):
    project.publish("1.5")
    project.publish("2.0")
    output = project.adopt("latest", 0)
    assert output.startswith("Adopted sglang 2.0.\n") and "1 passed" in output
    assert (project.root / "report.md").read_text().startswith("## Adopted sglang 2.0\n")
    assert (project.root / "requirements/2.0/cpu.txt").read_text() == "torch==2.0\n"
    assert "from 1.0" in project.adopt("1.5", 0)
    for version in ("1.0", "1.5", "2.0"):
        assert f'"{version}"' in project.applied(version, "srt/scale_seq/compat/release.py")

    before = project.tracked()
    assert project.adopt("1.5", 0) == "sglang 1.5 is already supported. There is nothing to do.\n"
    report = json.loads(project.adopt("latest", 0, "--json"))
    assert (report["release"], report["outcome"]) == ("2.0", "supported")
    assert project.tracked() == before


def test_a_conflict_is_mended_by_hand_and_the_rebase_is_not_reported_again(project):
    project.publish("2.0", IN_CONFLICT)
    before, work = project.tracked(), project.root / "build/rebase-2.0"
    output = project.adopt("2.0", 1)
    assert output.startswith("Not adopted: sglang 2.0. Patches are in conflict.")
    assert "conflict hooks/kv-pool.patch: srt/pool.py" in output
    assert "reaches every release" in output and "Short set" not in output
    assert "Its rebase is unfinished" in project.adopt("2.0", 1)
    assert project.tracked() == before

    git(work, "checkout", "--theirs", "python/sglang/srt/pool.py")
    git(work, "add", "--all")
    git(work, "rebase", "--continue")
    output = project.adopt("2.0", 0)
    assert "hooks/kv-pool-2.0.patch" in output and "EVERY" not in output
    assert "conflict" not in output + (project.root / "report.md").read_text()
    assert "up to date" in project.run("export", "--check", work)


def test_a_failing_test_writes_nothing_until_a_core_edit_mends_it(project):
    project.publish("2.0", OTHER_BEHAVIOUR)
    before, work = project.tracked(), project.root / "build/rebase-2.0"
    output = project.adopt("2.0", 1)
    assert "failed test_pool" in output and "assert -1 == 1" in output and "Pins:" in output
    assert project.tracked() == before

    append(
        work / "python/sglang/srt/scale_seq/model/wide.py", "\n\ndef rotate(x, _):\n    return x\n"
    )
    assert "in no commit" in project.adopt("2.0", 1)
    fold_into(work, "model")
    output = project.adopt("2.0", 0)
    assert "edited for EVERY release" in output and "core/model.patch" in output
    assert "Pins:" not in output and "Rebase:" not in output
    assert "def rotate" in project.applied("1.0", "srt/scale_seq/model/wide.py")


def test_a_changed_name_waits_for_a_reader_and_a_broken_import_for_an_edit(project):
    project.publish("2.0", {"srt/args.py": "class Args: ...\n"})
    project.publish("3.0", {"srt/args.py": ""})
    for _ in range(2):
        assert "broken sglang.srt.args.Args: gone" in project.adopt("3.0", 1)
    assert "Args.chunk_size: no longer on Args" in project.adopt("2.0", 1)
    assert "Args.chunk_size: no longer on Args" in project.adopt("2.0", 0)


def test_a_set_that_runs_no_test_does_not_pass_and_edited_pins_are_locked_again(project):
    project.publish("2.0")
    before, tests = project.tracked(), project.root / "tests/test_short.py"
    edit(tests, "@pytest.mark.short", "# No mark.")
    assert "no test ran" in project.adopt("2.0", 1)
    edit(tests, "# No mark.", "@pytest.mark.short\n@pytest.mark.skip")
    append(project.root / "build/adopt-2.0/requirements/cpu.in", "blake3\n")
    output = project.adopt("2.0", 1)
    assert "1 skipped" in output and "torch==2.0, blake3" in output
    assert project.tracked() == before


def test_patches_that_change_during_the_tests_are_not_overwritten(project, monkeypatch):
    def edit_meanwhile(*args, **options):
        append(project.patches / "series", "# A note.\n")
        return project.server_venv(*args, **options)

    monkeypatch.setattr(adoption, "server_venv", edit_meanwhile)
    project.publish("2.0")
    assert "series changed in patches/ during the tests" in project.adopt("2.0", 2)
    assert not [*project.root.glob("patches/2.0"), *project.root.glob("requirements/2.0")]


def test_a_release_that_is_absent_or_does_not_resolve(project, monkeypatch):
    def refuse(*_):
        raise SetupError("No such torch.")

    monkeypatch.setattr(adoption, "pin_release", refuse)
    project.publish("2.0")
    before = project.tracked()
    assert "could not download sglang==7.0" in project.adopt("7.0", 2)
    assert (project.root / "report.md").read_text().startswith("## Not adopted: sglang 7.0\n")
    assert "Pins: No such torch." in project.adopt("2.0", 1)
    assert project.tracked() == before


def test_a_long_report_fits_a_page_and_stays_text():
    page = Page("2.0", reason="See <b>@someone</b>.", full_report="all.txt")
    for title in ("Rebase", "Names", "Requirements", "Series", "Tests"):
        page.add(title, "summary", ["```\n# @someone " + "word " * 200] * 100)
    lines = page.as_markdown().splitlines()
    assert len(lines) <= 60 and "      and 92 more, in all.txt" in lines
    assert [line for line in lines if line[:4].strip()] == ["## Not adopted: sglang 2.0"]

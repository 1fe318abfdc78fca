"""rebase onto a real release, with its report compared with what importing the result shows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from scale_seq.git import Git
from scale_seq.install.target import find_target
from scale_seq.rebase.carry import OLD_SERIES_REF, rebase
from scale_seq.rebase.results import Verdict
from scale_seq.rebase.symbols import module_name
from scale_seq.stack.patch import PACKAGE_PREFIX
from scale_seq.stack.series import Stack
from tool.helpers import environment, git

pytestmark = pytest.mark.slow

# Near enough to the default release to import with the same dependencies.
ONTO = "0.5.18"


def introspect(folder, modules, members):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("introspect.py"), *modules, "--", *members],
        # The CPU engine would need the CPU import patch, which may be in conflict.
        env=environment(PYTHONPATH=folder / "python", SGLANG_USE_CPU_ENGINE="0"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("end", [0, -1], ids=["oldest", "newest"])
def test_a_supported_release_needs_no_work(tmp_path, end):
    """So a fork of it gets a report only of what the fork has changed."""
    report = rebase(Stack(), list(Stack().releases)[end], folder=tmp_path / "rebased")
    assert not report.needs_work


def test_report_is_true(tmp_path, series):
    if find_target().claimed_version() != series.version:
        pytest.skip("importing the two trees needs the default release's dependencies")
    folder = tmp_path / "rebased"
    report = rebase(Stack(), ONTO, old_version=series.version, folder=folder)

    # git's own rebase stopped at the first patch that the report has in conflict.
    picked = [each for each in report.patches if "left out, as its range says" not in each.notes]
    verdicts = [result.verdict for result in picked] + [Verdict.CONFLICT]
    assert int(git(folder, "rev-list", "--count", "upstream..")) == verdicts.index(Verdict.CONFLICT)
    Git(folder).attempt("rebase", "--abort")

    added = [PACKAGE_PREFIX + path for path, blob in series.stock_blobs.items() if blob is None]
    modules = [module_name(path) for path in added if path.endswith(".py")]
    changed = {finding.name for finding in report.check.findings if not finding.breaks_import}
    git(folder, "switch", "--detach", OLD_SERIES_REF)
    before = introspect(folder, modules, changed)
    git(folder, "switch", "--detach", "upstream")
    git(folder, "checkout", OLD_SERIES_REF, "--", *added)
    after = introspect(folder, modules, changed)

    assert before["broken"] == [] and before["shapes"]
    assert set(after["broken"]) == {f.name for f in report.check.findings if f.breaks_import}
    assert {n for n, old in before["shapes"].items() if after["shapes"].get(n) != old} == changed

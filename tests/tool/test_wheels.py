"""Fetching a wheel leaves the calling process as it was."""

import subprocess
import sys
from pathlib import Path

import scale_seq

LOOK_THEN_IMPORT = """
from scale_seq.stack import wheels
print(*wheels._pip()[1:])
import setuptools
"""


def test_setuptools_still_imports_after_the_search_for_pip():
    """torch imports it, and so sglang does."""
    done = subprocess.run(
        [sys.executable, "-c", LOOK_THEN_IMPORT],
        cwd=Path(scale_seq.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "-m pip\n"), done.stderr

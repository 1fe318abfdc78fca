"""What the table of features says of the release that is under test."""

import importlib.util
import runpy
from pathlib import Path

import pytest

from scale_seq.models.rules import features


def release():
    """The soak asks before it forks, so this imports nothing of sglang."""
    package = Path(importlib.util.find_spec("sglang").origin).parent
    return runpy.run_path(package / "srt/scale_seq/compat/release.py")["RELEASE"]


def release_has(name):
    return getattr(features, name).is_in(release())


def skip_without(name):
    if not release_has(name):
        pytest.skip(f"this release refuses {getattr(features, name).title}")

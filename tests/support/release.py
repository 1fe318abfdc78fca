"""Which release is under test."""

import importlib.util
import runpy
from pathlib import Path


def release():
    """The soak asks before it forks, so this imports nothing of sglang."""
    package = Path(importlib.util.find_spec("sglang").origin).parent
    return runpy.run_path(package / "srt/scale_seq/compat/release.py")["RELEASE"]

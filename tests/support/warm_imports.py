"""What the fork server of `warm_start.py` imports, and the variables that it read meanwhile."""

import gc
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

READ = set()
# The folders of tests/ would shadow packages, such as `kernels`.
sys.path[:] = PATH = [entry for entry in sys.path if Path(entry) != Path(__file__).parents[1]]
_GET = type(os.environ).__getitem__


def _read(environ, name):
    READ.add(name)
    return _GET(environ, name)


gc.disable()  # imports leave no garbage, only more and more objects to scan
with mock.patch.object(type(os.environ), "__getitem__", _read):
    for module in ("entrypoints.http_server", "models.qwen3", "models.llama"):
        importlib.import_module(f"sglang.srt.{module}")
gc.freeze()
gc.enable()

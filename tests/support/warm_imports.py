"""What the fork server of `warm_start.py` imports, and the variables that it read meanwhile."""

import os
import sys
from pathlib import Path
from unittest import mock

from support import quick_launch

READ = set()
# The folders of tests/ would shadow packages, such as `kernels`.
sys.path[:] = PATH = [entry for entry in sys.path if Path(entry) != Path(__file__).parents[1]]
_GET = type(os.environ).__getitem__


def _read(environ, name):
    READ.add(name)
    return _GET(environ, name)


with mock.patch.object(type(os.environ), "__getitem__", _read):
    quick_launch.import_sglang()
CAN_FORK = quick_launch.can_fork()

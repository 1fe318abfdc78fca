import shutil
import zipfile

import pytest

from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import pinned_wheel
from tool.helpers import commit_all, git, write_files
from tool.miniature import Miniature


@pytest.fixture(scope="session")
def series():
    stack = Stack()
    return stack.series(stack.default_version)


@pytest.fixture(scope="session")
def stock_files(series):
    """From the real wheel: every file that the series touches, and those that mark a package."""
    names = [path for path, blob in series.stock_blobs.items() if blob]
    names += ["__init__.py", "version.py", "srt/managers/schedule_batch.py", "srt/models/qwen3.py"]
    with zipfile.ZipFile(pinned_wheel(Stack().release())) as archive:
        return {name: archive.read(f"sglang/{name}") for name in names}


@pytest.fixture
def hooked_file(series):
    """One of upstream's files that the last hook changes."""
    changed = (change.path for patch in reversed(series.patches) for change in patch.changes)
    return next(path for path in changed if series.stock_blobs[path])


@pytest.fixture
def package(tmp_path, series, stock_files):
    """An installed sglang, on a path with spaces."""
    site = tmp_path / "my env/lib/python3.12/site-packages"
    write_files(site / "sglang", stock_files)
    (site / f"sglang-{series.version}.dist-info").mkdir()
    return site / "sglang"


@pytest.fixture
def repository(tmp_path, stock_files):
    """A git checkout on upstream's layout, which states no version."""
    folder = tmp_path / "my sglang"
    write_files(folder / "python/sglang", stock_files)
    git(folder, "init", "--quiet")
    commit_all(folder, "upstream")
    return folder


@pytest.fixture(scope="session")
def built_miniature(tmp_path_factory):
    miniature = Miniature(tmp_path_factory.mktemp("miniature"))
    miniature.build()
    return miniature


@pytest.fixture
def mini(built_miniature, tmp_path):
    return Miniature(shutil.copytree(built_miniature.root, tmp_path / "a project"))

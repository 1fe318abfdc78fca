import shutil

import pytest

from scale_seq.stack.generated import regenerate
from scale_seq.stack.new_files import OVERLAY
from scale_seq.stack.series import Stack
from tool.helpers import write_files
from tool.miniature import Miniature
from tool.trees import install, make_repository, release_files


@pytest.fixture(scope="session")
def series():
    stack = Stack()
    return stack.series(stack.default_version)


@pytest.fixture(scope="session")
def stock_files(series):
    return release_files(series.version)


@pytest.fixture
def hooked_file(series):
    """One of upstream's files that the last hook changes."""
    changed = (change.path for patch in reversed(series.patches) for change in patch.changes)
    return next(path for path in changed if series.stock_blobs[path])


@pytest.fixture
def package(tmp_path, series, stock_files):
    """An installed sglang, on a path with spaces."""
    return install(tmp_path / "my env", series.version, stock_files)


@pytest.fixture
def repository(tmp_path, stock_files):
    """A git checkout on upstream's layout, which states no version."""
    return make_repository(tmp_path / "my sglang", stock_files)


@pytest.fixture(scope="session")
def older_patches(tmp_path_factory, series):
    """The stack without its last patch, and with a module that the present one lacks."""
    root = shutil.copytree(Stack().root, tmp_path_factory.mktemp("older") / "patches")
    lines = (root / "series").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(series.patches[-1].name)]
    (root / "series").write_text("\n".join([*kept, ""]))
    write_files(root / OVERLAY, {"srt/scale_seq/retired/module.py": "x = 1\n"})
    regenerate(Stack(root))
    return root


@pytest.fixture(scope="session")
def built_miniature(tmp_path_factory):
    miniature = Miniature(tmp_path_factory.mktemp("miniature"))
    miniature.build()
    return miniature


@pytest.fixture
def mini(built_miniature, tmp_path):
    return Miniature(shutil.copytree(built_miniature.root, tmp_path / "a project"))

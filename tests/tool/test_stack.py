"""The patches themselves, against each release's real wheel."""

import pytest

from scale_seq.git import blob_id
from scale_seq.stack.footprint import CPU_IMPORT_PATCH, measure
from scale_seq.stack.rehearsal import rehearse
from scale_seq.stack.series import Stack
from tool.helpers import ROOT, git, scale_seq

STACK = Stack()
MIN_COMMON_SHARE = 0.85
MAX_UPSTREAM_LINES = 80


@pytest.fixture(scope="module", params=STACK.releases)
def series(request):
    return STACK.series(request.param)


@pytest.fixture(scope="module")
def checkout(series, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    scale_seq("checkout", folder, "--sglang", series.version)
    return folder


def test_every_file_belongs_to_a_series():
    files = {str(f.relative_to(STACK.root)) for f in STACK.root.glob("*/*")}
    listed = {name for version in STACK.releases for name in STACK.patch_names(version)}
    assert files == listed | {f"{version}/series" for version in STACK.releases}


def test_dockerfile_builds_on_the_default_release():
    assert f"ARG SGLANG={STACK.default_version}\n" in (ROOT / "Dockerfile").read_text()


def test_every_patch_has_its_header(series):
    assert series.patches[0].name == f"{series.version}/{CPU_IMPORT_PATCH}"
    missing = {patch.name: patch.missing_header_parts() for patch in series.patches}
    assert not any(missing.values()), missing


def test_logic_is_shared_and_hooks_are_few(series):
    footprint = measure(series)
    assert footprint.common_share >= MIN_COMMON_SHARE, str(footprint)
    assert footprint.num_upstream_lines <= MAX_UPSTREAM_LINES, str(footprint)


def test_export_changes_nothing(checkout):
    assert "up to date" in scale_seq("export", "--check", checkout)


def test_every_prefix_compiles(series, checkout):
    git(checkout, "switch", "--quiet", "--detach", "upstream")
    package = checkout / "python/sglang"
    stock = {p: blob and (package / p).read_bytes() for p, blob in series.stock_blobs.items()}
    git(checkout, "switch", "--quiet", "-")
    for patch, files in zip(series.patches, rehearse(series, stock), strict=True):
        assert {p: blob_id(text) for p, text in files.items()} == {
            change.path: change.blob_after for change in patch.changes
        }
        for path, text in files.items():
            if text is not None and path.endswith(".py"):
                compile(text, f"{path} after {patch.name}", "exec", dont_inherit=True)


def test_plain_git_am_gives_the_same_tree(series, checkout):
    folder = STACK.root / series.version
    git(checkout, "switch", "--quiet", "--detach", "upstream")
    git(checkout, "am", *(folder / line for line in (folder / "series").read_text().split()))
    difference = git(checkout, "diff", "--stat", "scale-seq")
    git(checkout, "switch", "--quiet", "scale-seq")
    assert difference == ""

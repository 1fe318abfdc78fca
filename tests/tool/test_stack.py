"""The patches themselves, against each release's real wheel."""

import pytest

from scale_seq.git import blob_id
from scale_seq.stack.checkout import Checkout
from scale_seq.stack.commits import read_commits
from scale_seq.stack.footprint import MAX_HOOK_HUNKS, measure
from scale_seq.stack.generated import read_stock
from scale_seq.stack.series import Stack
from scale_seq.transaction import read_if_present
from tool.helpers import ROOT, commit_all, git, scale_seq, write_files

STACK = Stack()
PATCHES = {patch.name: patch for series in STACK.all_series() for patch in series.patches}


@pytest.fixture(scope="module", params=STACK.releases)
def series(request):
    return STACK.series(request.param)


@pytest.fixture(scope="module")
def after_git_am(series, tmp_path_factory):
    """A repository of only the wheel's files that the series touches, patched by plain git."""
    folder = tmp_path_factory.mktemp("am")
    release = STACK.releases[series.version]
    stock = read_stock(release, series.paths)
    write_files(
        folder / "python/sglang", {p: text for p, text in stock.items() if text is not None}
    )
    git(folder, "init", "--quiet")
    commit_all(folder, "upstream")
    git(folder, "tag", "upstream")
    listing = STACK.root / series.version / "series"
    git(folder, "am", *(listing.parent / line for line in listing.read_text().split()))
    return Checkout.of(folder, release, series)


@pytest.fixture(scope="module")
def commits(after_git_am):
    return read_commits(after_git_am)


@pytest.fixture(scope="module")
def compiled_blobs():
    return set()


def test_every_file_is_in_a_series_or_generated():
    files = {str(file.relative_to(STACK.root)) for file in STACK.root.glob("*/*")}
    generated = {f"{version}/{name}" for version in STACK.releases for name in ("series", "stock")}
    assert files == PATCHES.keys() | generated | {"overlay/sglang"}


def test_generated_files_are_current():
    assert "up to date" in scale_seq("export", "--regenerate", "--check")


def test_dockerfile_builds_on_the_default_release():
    assert f"ARG SGLANG={STACK.default_version}\n" in (ROOT / "Dockerfile").read_text()


def test_every_patch_has_its_header():
    missing = {name: patch.missing_header_parts() for name, patch in PATCHES.items()}
    assert {name: parts for name, parts in missing.items() if parts} == {}


def test_core_is_whole_and_keeps_out_of_upstreams_files(series):
    core = [patch for patch in series.patches if patch.is_core]
    assert {patch.name for patch in core} == {name for name in PATCHES if PATCHES[name].is_core}
    assert {change.path for patch in core for change in patch.changes} <= set(series.added_paths)


def test_hooks_are_few(series):
    footprint = measure(series)
    assert footprint.num_hook_hunks <= MAX_HOOK_HUNKS, str(footprint)


def test_plain_git_am_gives_the_files_that_apply_expects(series, after_git_am):
    package = after_git_am.folder / "python/sglang"
    blobs = {path: blob_id(read_if_present(package / path)) for path in series.paths}
    assert blobs == series.patched_blobs


def test_every_commit_equals_its_patch(series, commits):
    """So export leaves each as it is."""
    pairs = zip(commits, series.patches, strict=True)
    assert [patch.name for commit, patch in pairs if not commit.equals(patch)] == []


def test_every_prefix_compiles(commits, compiled_blobs):
    for commit in commits:
        for change in commit.patch.changes:
            if change.path.endswith(".py") and change.blob_after not in {None, *compiled_blobs}:
                text = commit.git.run("cat-file", "blob", change.blob_after)
                compile(text, f"{change.path} after '{commit.subject}'", "exec", dont_inherit=True)
                compiled_blobs.add(change.blob_after)


@pytest.mark.parametrize(
    "version",
    [
        pytest.param(version, marks=() if version == STACK.default_version else pytest.mark.slow)
        for version in STACK.releases
    ],
)
def test_export_of_a_whole_checkout_changes_nothing(tmp_path, version):
    scale_seq("checkout", tmp_path, "--sglang", version)
    assert "up to date" in scale_seq("export", "--check", tmp_path)

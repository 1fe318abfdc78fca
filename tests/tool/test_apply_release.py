"""Which release a tree is taken for. The wrong one would be a silently wrong server."""

import pytest

from scale_seq.git import blob_id
from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import unpinned_wheel
from tool.helpers import append, git, refusal, run, snapshot, write_files
from tool.trees import install, release_files, status, wheel_files

RELEASES = list(Stack().releases)


@pytest.fixture
def neighbour(series):
    return RELEASES[RELEASES.index(series.version) + 1]


def rename(package, version):
    next(package.parent.glob("*.dist-info")).rename(package.parent / f"sglang-{version}.dist-info")


def edit_all(package, paths):
    for path in paths:
        append(package / path)


@pytest.mark.parametrize("version", RELEASES)
def test_fork_without_a_version_goes_by_its_files(tmp_path, version):
    series = Stack().series(version)
    edited = series.upstream_paths[-3:]
    write_files(tmp_path, release_files(version))
    edit_all(tmp_path, edited)
    theirs = snapshot(tmp_path)
    assert f"on sglang {version} " in run("apply", tmp_path)
    for path, blob in series.patched_blobs.items():
        content, end = (tmp_path / path).read_bytes(), b"# An edit.\n" * (path in edited)
        assert content.endswith(end) and blob_id(content.removesuffix(end)) == blob, path
    run("revert", tmp_path)
    assert snapshot(tmp_path) == theirs


@pytest.mark.parametrize("form", ["{}+mine", "{}.post1", "{}.dev12+gabc", "0.0.0.dev0"])
def test_version_of_a_fork_does_not_outweigh_its_files(package, series, neighbour, form):
    rename(package, form.format(neighbour))
    edit_all(package, series.upstream_paths[:2])
    assert status(package)["release"] == series.version


def test_stale_version_file_is_overruled(repository, series):
    write_files(repository, {"python/sglang/_version.py": "__version__ = version = '0.4.9'\n"})
    assert status(repository)["release"] == series.version


def test_stated_version_holds_however_much_was_edited(package, repository, series):
    git(repository, "tag", f"v{series.version}")
    for folder in (package, repository / "python/sglang"):
        edit_all(folder, series.upstream_paths)
        assert status(folder)["release"] == series.version


def test_doubt_is_settled_by_the_option_and_remembered(repository, series):
    edit_all(repository / "python/sglang", series.upstream_paths)
    for command in ("apply", "status"):
        assert "--sglang VERSION" in refusal(repository, command, repository)
    assert status(repository, "--sglang", series.version)["state"] == "stock"
    assert "not supported" in refusal(repository, "apply", repository, "--sglang", "0.4.9")
    run("apply", repository, "--sglang", series.version)
    assert status(repository)["release"] == series.version
    assert "Already applied" in run("apply", repository)


def test_tree_halfway_between_two_releases_is_in_doubt(tmp_path, series, stock_files, neighbour):
    later, theirs = release_files(neighbour), Stack().series(neighbour).upstream_paths
    telling = [p for p in series.upstream_paths if p in theirs and later[p] != stock_files[p]]
    write_files(tmp_path, stock_files | {path: later[path] for path in telling[::2]})
    assert "--sglang VERSION" in refusal(tmp_path, "apply", tmp_path)


def test_option_does_not_outweigh_the_files(repository, series, neighbour):
    message = refusal(repository, "apply", repository, "--sglang", neighbour)
    assert f"is sglang {series.version}, not {neighbour}" in message


def test_stated_version_that_the_files_contradict(package, series, neighbour):
    rename(package, neighbour)
    assert f"its files are those of {series.version}" in refusal(package, "apply", package)
    assert f"on sglang {series.version} " in run("apply", package, "--sglang", series.version)


@pytest.mark.parametrize("version", ["0.4.9", "0.4.9+cu130"])
def test_unsupported_release_is_named(package, series, version):
    rename(package, version)
    for command in ("apply", "status"):
        message = refusal(package, command, package)
        assert "sglang 0.4.9, which is not supported" in message and series.version in message


@pytest.mark.slow
def test_real_unsupported_release_is_refused(tmp_path):
    files = wheel_files(unpinned_wheel("0.5.16"))
    package = install(tmp_path / "env", "0.5.16", files)
    for options in ([], ["--sglang", "0.5.17"]):
        assert "0.5.16, which is not supported" in refusal(package, "apply", package, *options)
    write_files(tmp_path / "source", files)
    assert "Cannot tell which release" in refusal(tmp_path, "apply", tmp_path / "source")


def test_git_am_of_a_neighbours_series_is_noticed(mini):
    changes = {
        name: (mini.install("1.0") / name).read_text() + "later = True\n"
        for name in ("srt/pool.py", "srt/registry.py")
    }
    mini.support({"1.1": changes})
    package = mini.install("1.1")
    for patch in Stack(mini.patches).series("1.0").patches:
        git(package.parent, "apply", "-p2", mini.patches / patch.name)
    found = status(package, **mini.variables)
    assert (found["release"], found["state"]) == ("1.1", "outdated")
    run("apply", package, **mini.variables)
    assert 'RELEASE = "1.1"' in (package / "srt/scale_seq/compat/release.py").read_text()


def test_unknown_stack_is_named(package):
    write_files(package, {"srt/scale_seq/compat/release.py": 'RELEASE = "9.9"\n'})
    found = status(package)
    assert (found["release"], found["state"]) == ("9.9", "outdated")
    for command in ("apply", "revert"):
        assert "a stack for sglang 9.9" in refusal(package, command, package)

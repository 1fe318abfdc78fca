"""Trees that hold other changes, in the files that the stack touches too."""

import json
import shutil

import pytest

from scale_seq.stack.series import Stack
from tool.helpers import append, commit_all, edit, git, refusal, run, snapshot, write_files
from tool.trees import SCHEDULER, head, is_patched, make_repository, offline, status

BEFORE, AFTER = "# Theirs, before ours.\n", "# Theirs, after ours.\n"


def prepend(file, text):
    file.write_bytes(text.encode() + file.read_bytes())


def expected(folder, source, change):
    """A snapshot of `source` once `change` is made to a copy of it."""
    change(shutil.copytree(source, folder))
    return snapshot(folder)


@pytest.fixture(params=["wheel cached", "offline"])
def network(request, tmp_path):
    """Offline there is no stock file to merge from, only the patches' context."""
    return offline(tmp_path) if request.param == "offline" else {}


def test_own_line_in_the_scheduler_is_kept(package, series, network):
    append(package / SCHEDULER, BEFORE)
    theirs = snapshot(package)
    assert status(package, **network)["state"] == "stock"
    run("apply", package, **network)
    found = status(package, **network)
    assert (found["state"], found["edited"]) == ("applied", [])
    applied = (package / SCHEDULER).read_text()
    run("revert", package, **network)
    assert snapshot(package) == theirs

    edit(package / SCHEDULER, BEFORE, "")
    run("apply", package)
    assert applied == (package / SCHEDULER).read_text() + BEFORE


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_another_project_before_and_after_ours(tmp_path, package, series, options, network):
    for path in series.upstream_paths[-3:]:
        prepend(package / path, BEFORE)

    def patch_after(folder):
        for path in series.upstream_paths[-3:]:
            append(folder / path, AFTER)

    theirs = expected(tmp_path / "theirs", package, patch_after)
    run("apply", package, **network)
    patch_after(package)
    assert status(package, **network)["edited"] == sorted(series.upstream_paths[-3:])
    both = snapshot(package)
    assert "Already applied" in run("apply", package, **network)
    assert snapshot(package) == both
    run("revert", package, *options, **network)
    assert snapshot(package) == theirs


@pytest.mark.parametrize("options", [[], ["--commit"]])
def test_upgrade_keeps_every_change(repository, older_patches, series, hooked_file, options):
    package = repository / "python/sglang"
    prepend(package / hooked_file, "# Committed before.\n")
    commit_all(repository, "before")
    prepend(package / hooked_file, "# Staged.\n")
    git(repository, "add", "--all")
    prepend(package / hooked_file, "# Unstaged.\n")
    theirs, base = (package / hooked_file).read_text(), head(repository)
    run("apply", repository, "--patches", older_patches, *options)
    append(package / hooked_file, AFTER)

    assert "in place of" in run("apply", repository, *options)
    assert not (package / "srt/scale_seq/retired").exists()
    if options:
        assert git(repository, "rev-list", "--count", f"{base}..") == str(len(series.patches))
        assert git(repository, "diff", "--cached", "--numstat").startswith("1\t0\t")
        assert git(repository, "diff", "--numstat").startswith("2\t0\t")
    copy = shutil.copytree(package, repository.parent / "copy")
    edit(copy / hooked_file, "# Unstaged.\n# Staged.\n# Committed before.\n", "")
    edit(copy / hooked_file, AFTER, "")
    assert is_patched(copy, series)

    run("revert", repository)
    assert (package / hooked_file).read_text() == theirs + AFTER
    assert head(repository) == base
    assert git(repository, "status", "--porcelain", "--ignored").splitlines() == [
        f"MM python/sglang/{hooked_file}"
    ]


def test_upgrade_under_the_users_later_commits(repository, older_patches, series, hooked_file):
    package = repository / "python/sglang"
    theirs = expected(repository.parent / "theirs", package, lambda p: append(p / hooked_file))
    run("apply", "--commit", repository, "--patches", older_patches)
    append(package / hooked_file)
    commit_all(repository, "my work")
    mine = head(repository)
    run("apply", "--commit", repository)
    assert git(repository, "rev-list", "--count", f"{mine}..") == str(1 + len(series.patches))
    assert git(repository, "status", "--porcelain") == ""
    run("revert", repository)
    assert snapshot(package) == theirs
    assert git(repository, "status", "--porcelain") == ""
    assert git(repository, "rev-parse", "HEAD^") == mine


@pytest.mark.parametrize("depth", [[], ["--depth=1"]], ids=["whole", "shallow"])
@pytest.mark.slow
def test_clone_of_our_commits(tmp_path, repository, older_patches, series, hooked_file, depth):
    append(repository / "python/sglang" / hooked_file, BEFORE)
    commit_all(repository, "theirs")
    theirs, base = snapshot(repository), head(repository)
    run("apply", "--commit", repository, "--patches", older_patches)
    reverted, upgraded = tmp_path / "reverted", tmp_path / "upgraded"
    for clone in (reverted, upgraded):
        git(tmp_path, "clone", *depth, repository.as_uri(), clone)

    assert status(upgraded, "--patches", older_patches)["state"] == "applied"
    assert status(upgraded)["state"] == "outdated"
    run("apply", "--commit", upgraded)
    assert status(upgraded)["state"] == "applied"
    assert git(upgraded, "status", "--porcelain") == ""
    for clone in (reverted, upgraded):
        run("revert", clone)
        assert snapshot(clone) == theirs
        assert depth or head(clone) == base


@pytest.mark.slow
def test_pull_outdates_the_receipt(tmp_path, repository, older_patches):
    stock = snapshot(repository)
    run("apply", "--commit", repository, "--patches", older_patches)
    git(tmp_path, "clone", repository, "colleague")
    run("apply", "--commit", tmp_path / "colleague")
    git(repository, "fetch", tmp_path / "colleague")
    git(repository, "reset", "--hard", "FETCH_HEAD")
    assert status(repository)["state"] == "applied"
    run("revert", repository)
    assert snapshot(repository) == stock


def test_change_amended_into_our_commit_is_kept(repository, hooked_file):
    run("apply", "--commit", repository)
    write_files(repository, {"notes.txt": "mine"})
    git(repository, "add", "notes.txt")
    git(repository, "commit", "--amend", "--no-edit")
    tip = head(repository)
    assert "its commits stay" in run("revert", repository)
    assert head(repository) == tip


@pytest.mark.parametrize("kind", ["folder finder", "path file"])
def test_editable_install_is_found(tmp_path, repository, kind):
    site, source = tmp_path / "env/lib/python3.12/site-packages", repository / "python"
    origin = json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}})
    if kind == "path file":
        write_files(site, {"easy-install.pth": f"import os\n{source}\n"})
    else:
        write_files(site, {"sglang-0.0.0.dist-info/direct_url.json": origin})
    assert status(tmp_path / "env")["target"] == str(source / "sglang")


class TestAtOurLines:
    """On the miniature, whose hook changes line 10 of the registry."""

    OURS = "backend_10 = 'scale_seq'\n"

    @pytest.fixture
    def package(self, mini):
        return mini.install("1.0")

    @pytest.fixture
    def registry(self, package):
        return package / "srt/registry.py"

    @pytest.mark.parametrize("options", [[], ["--check"], ["--commit"]])
    def test_conflict_names_the_file(self, mini, package, registry, options):
        edit(registry, "backend_10 = 10", "backend_10 = 'theirs'")
        git(package.parent, "init", "--quiet")
        commit_all(package.parent, "theirs")
        tip = head(package)
        message = refusal(package, "apply", package, *options, **mini.variables)
        assert "srt/registry.py" in message and "srt/pool.py" not in message
        assert head(package) == tip

    @pytest.mark.parametrize("source", ["cache", "index", "history"])
    def test_edit_inside_the_context_is_merged(self, mini, package, registry, source):
        if source != "cache":
            shutil.rmtree(mini.root / "cache")
        if source == "history":
            shutil.rmtree(mini.root / "index")
            git(package.parent, "init", "--quiet")
            commit_all(package.parent, "upstream")
        edit(registry, "backend_12 = 12", "backend_12 = 'theirs'")
        run("apply", package, **mini.variables)
        assert f"{self.OURS}backend_11 = 11\nbackend_12 = 'theirs'\n" in registry.read_text()

    def test_lookalike_of_our_site_is_left_alone(self, mini, package, registry):
        lookalike = "".join(registry.read_text().splitlines(keepends=True)[7:14])
        theirs = "# Their copy.\n" * 7 + lookalike + "# Its end.\n"
        prepend(registry, theirs)
        run("apply", package, **mini.variables)
        assert registry.read_text().startswith(theirs) and self.OURS in registry.read_text()

    def test_line_that_touches_ours_is_kept(self, mini, package, registry):
        theirs = registry.read_text().replace("backend_11", "theirs = 1\nbackend_11")
        run("apply", package, **mini.variables)
        edit(registry, self.OURS, self.OURS + "theirs = 1\n")
        assert "Already applied" in run("apply", package, **mini.variables)
        run("revert", package, **mini.variables)
        assert registry.read_text() == theirs

    def test_force_saves_what_it_undoes(self, mini, package, registry):
        module, theirs = package / "srt/scale_seq/model/wide.py", registry.read_text() + AFTER
        run("apply", package, **mini.variables)
        edit(registry, self.OURS, "backend_10 = 'scale_seq, tuned'\n")
        append(registry, AFTER)
        append(module)
        edited = {registry.read_text(), module.read_text()}
        for command in ("apply", "revert"):
            message = refusal(package, command, package, **mini.variables)
            assert "srt/registry.py" in message and "revert --force" in message

        output = run("revert", "--force", package, **mini.variables)
        assert registry.read_text() == theirs and not module.parent.exists()
        saved = [file for file in package.glob(".scale-seq-saved/**/*") if file.is_file()]
        assert {file.read_text() for file in saved} == edited
        assert all(str(file) in output for file in saved)

    def test_hook_that_was_taken_out_is_put_back(self, mini, package, registry):
        run("apply", package, **mini.variables)
        edit(registry, self.OURS, "backend_10 = 10\n")
        append(registry, AFTER)
        assert "Applied" in run("apply", package, **mini.variables)
        assert self.OURS in registry.read_text() and AFTER in registry.read_text()


def test_edit_of_our_own_file_survives_an_upgrade(package, older_patches, series):
    path = next(path for path in reversed(series.added_paths) if path.endswith(".py"))
    run("apply", package, "--patches", older_patches)
    append(package / path, AFTER)
    run("apply", package)
    assert (package / path).read_text().endswith(AFTER)
    assert status(package)["edited"] == [path]
    assert path in refusal(package, "revert", package)


def test_edit_of_a_file_that_an_upgrade_drops_is_a_conflict(package, older_patches):
    run("apply", package, "--patches", older_patches)
    append(package / "srt/scale_seq/retired/module.py")
    assert "srt/scale_seq/retired/module.py" in refusal(package, "apply", package)


def test_git_am_of_part_of_the_series_is_completed(tmp_path, stock_files, series):
    repository = make_repository(tmp_path / "sglang", stock_files)
    git(repository, "am", *(Stack().root / patch.name for patch in series.patches[:-1]))
    assert status(repository)["state"] == "outdated"
    run("apply", repository)
    assert is_patched(repository / "python/sglang", series)

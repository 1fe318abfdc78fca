"""A stack and a checkout that scale-seq 0.1.0 wrote: common/, and a series for each release."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tool.helpers import append, commit_all, git, refusal, snapshot, write_files
from tool.miniature import Miniature, fold_into, message, pin

SRT = "python/sglang/srt"
STORED = json.loads(Path(__file__).with_name("first_layout.json").read_bytes())


@pytest.fixture
def old(tmp_path):
    old = Miniature(tmp_path)
    write_files(old.patches, {name: "".join(lines) for name, lines in STORED["patches"].items()})
    # A wheel holds the time of its making, so these two have other hashes than the stored ones.
    wheels = {version: old.publish(version) for version in ("1.0", "2.0")}
    pins = "".join(pin(wheel, version) for version, wheel in wheels.items())
    write_files(old.patches, {"releases.toml": f'default = "1.0"\n{pins}'})
    shutil.copytree(old.root / "index", old.root / "cache")
    record = STORED["record"] | {"release": STORED["record"]["release"].copy()}
    record["release"]["sha256"] = pin(wheels["1.0"], "1.0").split('"')[-2]

    git(old.root, "init", "--quiet", "--initial-branch=scale-seq", "work")
    history = "".join(STORED["history"]).encode()
    subprocess.run(["git", "-C", old.work, "fast-import", "--quiet"], input=history, check=True)
    git(old.work, "reset", "--quiet", "--hard")
    write_files(old.work, {".git/scale-seq.json": json.dumps(record)})
    return old


def test_stack_serves_as_it_is(old):
    before = snapshot(old.patches)
    assert "'scale_seq'" in old.applied("2.0", "srt/pool.py")
    old.run("checkout", "again", "--sglang", "2.0")
    for checkout in ("work", "again", "work"):
        assert "up to date" in old.run("export", checkout)
    assert snapshot(old.patches) == before


def test_first_change_makes_it_one_series(old):
    untouched = (old.patches / "2.0/registry.patch").read_bytes()
    append(old.work / SRT / "registry.py")
    fold_into(old.work, "registry")
    assert "separate series become one" in old.run("export", "work")
    assert sorted(old.listing()) == [
        "core/model.patch",
        "hooks/kv-pool-2.0.patch  >=2.0",
        "hooks/kv-pool.patch  <2.0",
        "hooks/registry-2.0.patch  >=2.0",
        "hooks/registry.patch  <2.0",
    ]
    assert (old.patches / "hooks/registry-2.0.patch").read_bytes() == untouched
    assert not (old.patches / "common").exists()
    assert "An edit" in old.applied("1.0", "srt/registry.py")
    assert "up to date" in old.run("export", "--check", "work")


def test_checkout_exports_to_a_stack_that_has_moved_on(old):
    old.run("export", "--regenerate")
    old.run("checkout", "newer")
    append(old.root / "newer" / SRT / "scale_seq/wide.py")
    fold_into(old.root / "newer", "model")
    old.run("export", "newer")

    append(old.work / SRT / "args.py")
    commit_all(old.work, message("args: add one", "1.0/args.patch"))
    assert "Kept the newer core/model.patch" in old.run("export", "work")
    assert old.listing()[-1] == "hooks/args.patch  <2.0"
    assert "An edit" in old.applied("1.0", "srt/scale_seq/wide.py")

    append(old.work / SRT / "scale_seq/wide.py", "# Ours.\n")
    fold_into(old.work, "model")
    output = refusal(old.patches, "export", old.work, **old.variables)
    assert "core/model.patch changed in patches/" in output and "Make a new checkout" in output

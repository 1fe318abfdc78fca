"""The package, installed away from the project, patches a real sglang that then serves."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from scale_seq.install.target import find_target
from scale_seq.stack.series import Stack
from scale_seq.stack.wheels import pinned_wheel
from tool.helpers import ROOT, commit_all, environment, git

pytestmark = pytest.mark.slow


def run(*command, cwd, code=0, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement, folder):
    """Install into a new virtual environment, and return its bin/."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--quiet", "--no-compile", requirement, cwd=folder.parent)
    return folder / "bin"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to hand to `pip install`, by kind. The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("sources")
    project = folder / "project"
    for name in ("scripts", "patches"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(os.path.isfile, ROOT.glob("[!.]*")):
        shutil.copy(file, project)
    git(project, "init", "--quiet")
    commit_all(project, "The project")
    builder = install("build", folder / "builder")
    run(builder / "python", "-m", "build", "--outdir", folder, project, cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{project.as_uri()}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_command_carries_the_stack(tmp_path, sources, package, series, kind):
    command = install(sources[kind], tmp_path / "tool") / "scale-seq"
    assert "sglang is not installed" in run(command, "apply", cwd=tmp_path, code=2)
    output = run(command, "apply", cwd=tmp_path, VIRTUAL_ENV=tmp_path / "my env")
    assert f"Applied stack {series.digest}" in output and str(package) in output
    expanded = run(command, "expand", "a", "b", "--streams", "2", cwd=tmp_path, code=2)
    assert "There is no folder a" in expanded  # it needs no extra
    assert "`models` extra" in run(command, "verify", "a", cwd=tmp_path, code=2)


def test_apply_expand_launch_and_verify(tmp_path, sources):
    from support.commands import write_qwen3
    from support.reference import Reference
    from support.server import Server

    # A fresh copy of the release whose dependencies this environment has.
    site = tmp_path / "site"
    release = Stack().release(find_target().claimed_version())
    with zipfile.ZipFile(pinned_wheel(release)) as archive:
        archive.extractall(site)
    command = install(f"{sources['wheel']}[demo]", tmp_path / "tool") / "scale-seq"
    assert str(site) in run(command, "apply", cwd=tmp_path, PYTHONPATH=site)

    model = tmp_path / "model"
    run(command, "expand", write_qwen3(tmp_path / "qwen3"), model, "--streams", "2", cwd=tmp_path)
    assert (model / "modeling_qwen3_scale_seq.py").is_file()
    assert "n=2" in run(command, "doctor", model, cwd=tmp_path, PYTHONPATH=site)
    flags = "--attention-backend torch_native --dtype float32"
    with Server(model, tmp_path, flags, env={"PYTHONPATH": str(site)}, quick=False) as server:
        completion = server.generate(list(range(20)), 4)
        verify = (command, "verify", model, "--url", server.url)
        assert "`models` extra" in run(*verify, cwd=tmp_path, code=2)
        # This environment lends its torch. Its own scale_seq is editable, so not on that path.
        assert "\nMATCH" in run(*verify, cwd=tmp_path, PYTHONPATH=sysconfig.get_path("purelib"))
    expected = Reference(model).logprobs(completion.ids)
    assert completion.logprobs == pytest.approx(list(map(float, expected)), abs=1e-4)

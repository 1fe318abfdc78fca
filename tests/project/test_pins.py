"""The locks under requirements/, and how a wheel's metadata becomes a release's cpu.in."""

import re
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from devtools import project
from devtools.envs.pins import cpu_inputs
from devtools.project import REQUIREMENTS


def lines(path):
    stripped = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return set(filter(None, stripped))


@pytest.mark.parametrize("release", project.releases())
def test_every_release_is_locked_to_exact_versions_of_what_it_asks_for(release):
    folder = REQUIREMENTS / release
    for lock in folder.glob("*.txt"):
        assert all(re.fullmatch(r"[\w.-]+==[\w.]+", pin) for pin in lines(lock)), lock
    locked = dict(pin.split("==") for pin in lines(folder / "cpu.txt"))
    for inputs in (folder / "cpu.in", REQUIREMENTS / "cpu.in", REQUIREMENTS / "dev.in"):
        for wanted in map(Requirement, lines(inputs)):
            assert locked[canonicalize_name(wanted.name)] in wanted.specifier, wanted
    if (folder / "cpu-slow.txt").exists():
        assert lines(folder / "cpu.txt") < lines(folder / "cpu-slow.txt")


@pytest.mark.parametrize("release", project.releases())
def test_every_release_has_a_gpu_lock_with_the_torch_of_its_cpu_lock(release):
    cpu, gpu = (lines(REQUIREMENTS / release / f"{device}.txt") for device in ("cpu", "gpu"))
    assert {pin for pin in cpu if pin.startswith(("torch==", "triton=="))} < gpu


def test_a_wheel_gives_its_pins_and_the_packages_that_a_start_imports(tmp_path):
    requirements = [
        "torch==9.0",
        "torchvision",
        "tokenizers<2",
        "Light_One>=1",
        "by-hand",
        "guarded==1",
        "unreached==1",
        "kernels==1",
        'numpy==1; extra == "test"',
        'pillow==1; platform_machine == "aarch64"',
    ]
    files = {
        "sglang-9.dist-info/METADATA": "".join(f"Requires-Dist: {r}\n" for r in requirements),
        "sglang/srt/entrypoints/http_server.py": "from ..utils import helper",
        "sglang/srt/utils/__init__.py": "if gpu:\n    import guarded",
        "sglang/srt/utils/helper.py": "import os, light_one.fast",
        "sglang/srt/other.py": "import unreached",
    }
    with zipfile.ZipFile(tmp_path / "sglang.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    (tmp_path / "cpu.in").write_text("by-hand  # imported in a function\nno-longer-required\n")
    (tmp_path / "cpu.txt").write_text("tokenizers==1.0\n")
    expected = ["by-hand", "light-one>=1", "tokenizers<2", "torch==9.0"]
    assert cpu_inputs(tmp_path / "sglang.whl", neighbour=tmp_path) == expected

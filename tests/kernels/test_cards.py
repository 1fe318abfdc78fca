"""Each kernel compiles for each kind of card, and fits its shared memory. No GPU is needed."""

import ast
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import ROOT

# The most that a block may have, in KiB, by CUDA's table of compute capabilities.
SHARED_KIB = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}


@functools.cache
def compiled(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for.py")
    done = subprocess.run(
        [sys.executable, script, *capability.split(".")], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_compile_and_fit(capability):
    needs = compiled(capability)["shared_bytes"]
    print(needs)
    assert 2**14 < max(needs.values()) <= 1024 * SHARED_KIB[capability], needs


def test_no_loop_overwrites_what_the_tensor_cores_still_read():
    """Triton 3.6 lets that happen, and the results are then wrong only now and then."""
    assert compiled("9.0")["racing"] == []


def test_no_kernel_is_left_out():
    """A kernel is a Triton function that returns nothing, and that no other one calls."""
    defined, called = {}, set()
    for file in (ROOT / "patches/overlay").rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if any(
                "triton.jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ())
            ):
                if ast.unparse(node.returns) == "None":
                    defined[f"{file.stem}.{node.name}"] = node.name
                called |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    assert {path for path, name in defined.items() if name not in called} == set(
        compiled("9.0")["shared_bytes"]
    )

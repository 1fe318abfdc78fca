"""What scale-seq 0.1.0 offered is still there, and the folders' imports point one way."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from scale_seq.cli import main
from tool.helpers import ROOT, environment

FLAGS = {
    "apply": "target --check --commit --patches",
    "status": "target --json --series-only --patches",
    "revert": "target --force --patches",
    "checkout": "folder --sglang --wheel --patches",
    "export": "folder --check --force --patches",
    "rebase": "--onto --from --dir --markdown --recheck --wheel --patches",
    "doctor": "model --target --gpu-memory --patches",
    "demo-model": "folder --streams",
}
MAKE_TARGETS = "help serve test test-all test-gpu test-gpu-8b soak bench lint ci rebase lock"
NAMES = {
    "stack": "Stack Series Release DEFAULT_PATCHES",
    "apply": "apply",
    "revert": "revert",
    "status": "State Status read_status as_text as_json",
    "target": "Target find_target environment_target",
    "checkout": "Checkout create_checkout",
    "export": "ExportResult export",
    "rebase": "rebase recheck RebaseReport PatchResult Verdict",
    "report": "as_text as_markdown",
    "doctor": "Diagnosis diagnose",
    "capacity": "kv_bytes_per_token host_table_bytes gpu_weight_bytes estimate_pool_tokens",
    "gpu": "Gpu first_gpu",
    "model_config": "ModelConfig read_json_object read_model_config",
    "tensors": "check_tensors",
    "demo": "build_demo_model",
}
# Every folder may also import the modules beside the folders, but for `cli`.
MAY_IMPORT = {
    "stack": set(),
    "install": {"stack"},
    "rebase": {"stack", "install"},
    "models": {"stack", "install"},
}


@pytest.mark.parametrize("command", FLAGS)
def test_command_has_its_flags(command):
    offered = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert offered >= set(FLAGS[command].split())


def test_makefile_has_its_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) >= set(MAKE_TARGETS.split())


@pytest.mark.parametrize("module", NAMES)
def test_name_imports_from_its_first_module(module):
    found = importlib.import_module(f"scale_seq.{module}")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_old_and_new_imports_share_one_module_which_loads_on_demand():
    program = """
import sys, scale_seq.stack, scale_seq.rebase
assert not {"scale_seq.stack.series", "scale_seq.rebase.carry"} & set(sys.modules)
from scale_seq import status
import scale_seq.install.status
assert status is scale_seq.install.status is scale_seq.status
"""
    variables = environment(PYTHONPATH=ROOT / "scripts")
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)


def imported_parts(file):
    """The folders and modules directly under scale_seq that a file imports, in functions too."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("scale_seq.")}


def test_imports_point_one_way():
    package = ROOT / "scripts/scale_seq"
    plain = {file.stem for file in package.glob("*.py")} - {"cli"} | {"__version__"}
    wrong = {}
    for file in package.rglob("*.py"):
        part = file.relative_to(package).parts[0]
        if part not in ("cli.py", "__main__.py"):
            allowed = plain | {part} | MAY_IMPORT.get(part, set())
            wrong[str(file.relative_to(package))] = imported_parts(file) - allowed
    assert len(wrong) > len(plain)
    assert {file: parts for file, parts in wrong.items() if parts} == {}

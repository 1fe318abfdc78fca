"""The documented commands are there, and the folders' imports point one way."""

import ast
import re

import pytest

from scale_seq.cli import main
from tool.helpers import ROOT

FLAGS = {
    "apply": "target --check --commit --patches",
    "status": "target --json --series-only --patches",
    "revert": "target --force --patches",
    "checkout": "folder --sglang --wheel --patches",
    "export": "folder --check --force --patches",
    "rebase": "--onto --from --dir --markdown --recheck --wheel --patches",
    "doctor": "model --target --gpu-memory --patches",
    "demo-model": "folder --streams",
    "draft": "--minutes --data --init --disk --device",
}
MAKE_TARGETS = "help serve draft test test-all test-gpu test-gpu-8b soak bench lint ci rebase lock"
# Every folder may also import the modules beside the folders, but for `cli`.
MAY_IMPORT = {
    "stack": set(),
    "install": {"stack"},
    "rebase": {"stack", "install"},
    "models": {"stack", "install"},
    "drafts": {"stack", "models", "serving"},
}


@pytest.mark.parametrize("command", FLAGS)
def test_command_has_its_flags(command):
    offered = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert offered >= set(FLAGS[command].split())


def test_makefile_has_its_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) >= set(MAKE_TARGETS.split())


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

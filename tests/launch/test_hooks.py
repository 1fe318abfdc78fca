"""The hook table fits this release, a misfit stops the start, and each process gets its hooks."""

import asyncio
import inspect
import os
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path
from types import ModuleType

import pytest

from support import stock
from support.checkpoints import write_checkpoint
from support.launching import resolve
from support.server import Server

VALIDATE = "sglang.srt.managers.tokenizer_manager:TokenizerManager._validate_one_request"
# Prints the targets that are hooked once the model's flags are resolved.
COUNT_HOOKS = """
import pkgutil, sys
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.hooks import HOOKS
from support.launching import resolve
targets = {hook.target for hook in HOOKS if any(map(within, hook.releases))}
for model in sys.argv[1:]:
    resolve(model)
    hooked = [t for t in targets if hasattr(pkgutil.resolve_name(t), "scale_seq_hooks")]
    print("hooked", len(hooked), "of", len(targets))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 2)


@pytest.fixture
def upstream(monkeypatch):
    """A module to hook, and a function that installs rows on it."""
    from sglang.srt.scale_seq.hooks import install as installer
    from sglang.srt.scale_seq.hooks.row import Hook

    module, ours = ModuleType("sglang.made_up"), ModuleType("sglang.srt.scale_seq.made_up")
    for each in (module, ours):
        monkeypatch.setitem(sys.modules, each.__name__, each)

    def install(target, kind, function, parameters):
        ours.function = function
        row = Hook(f"sglang.made_up:{target}", kind, "made_up:function", {"": parameters}, "")
        monkeypatch.setattr(installer, "HOOKS", [row])
        installer._sites.cache_clear()
        installer.install()

    module.install = install
    yield module
    installer._sites.cache_clear()


def test_only_our_model_installs_the_hooks(model, tmp_path):
    plain = stock.write_plain_model(tmp_path, "qwen3")
    done = subprocess.run(
        [sys.executable, "-c", COUNT_HOOKS, plain, model],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    counts = [line.split()[1::2] for line in done.stdout.splitlines() if line.startswith("hooked")]
    assert len(counts) == 2, done.stderr
    (for_plain, total), (for_ours, _) = counts
    assert (for_plain, for_ours) == ("0", total) and int(total) > 10


def test_every_row_gives_a_reason_and_one_signature_a_release():
    from packaging.specifiers import SpecifierSet

    from scale_seq.stack.series import Stack
    from sglang.srt.scale_seq.hooks import HOOKS

    for hook in HOOKS:
        ranges = list(map(SpecifierSet, hook.releases))
        counts = [sum(release in each for each in ranges) for release in Stack().releases]
        assert max(counts) == 1 and hook.reason.endswith("."), hook


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda self, obj, token_ids: None, "it takes (self, obj, token_ids), not (self, obj, in"),
        (None, "it is missing"),
    ],
)
def test_a_changed_target_stops_the_start(model, monkeypatch, change, fault):
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.scale_seq.hooks import install as installer

    monkeypatch.delattr(TokenizerManager, "_validate_one_request")
    if change:
        monkeypatch.setattr(TokenizerManager, "_validate_one_request", change, raising=False)
    installer._sites.cache_clear()
    with pytest.raises(SystemExit) as caught:
        resolve(model)
    assert f"cannot go on {VALIDATE}: {fault}" in str(caught.value)


def test_a_subclass_cannot_pass_a_hook_by(upstream):
    from sglang.srt.scale_seq.hooks import install as installer

    class Parent:
        def step(self, size):
            return size

    class Delegating(Parent):
        def step(self, *args):
            return super().step(*args) + 1

    upstream.Parent, seen = Parent, []
    upstream.install("Parent.step", "before", lambda _, size: seen.append(size), "self, size")

    class Replacing(Parent):
        def step(self, size):
            return -size

    installer.install()
    installer.install()
    assert [Parent().step(1), Delegating().step(2), Replacing().step(size=3)] == [1, 3, -3]
    assert seen == [1, 2, 3]

    class Renaming(Parent):
        def step(self, count):
            return count

    with pytest.raises(SystemExit, match=r"override in .*Renaming takes \(self, count\)"):
        installer.install()


def test_a_function_that_was_imported_by_name_is_hooked(upstream):
    upstream.scale = upstream.alias = lambda value, *, factor=2: value * factor
    upstream.install(
        "scale",
        "around",
        lambda proceed, value, factor: proceed(factor=factor + 1),
        "value, *, factor",
    )
    assert (upstream.scale(5), upstream.alias(value=5, factor=3)) == (15, 20)


def test_a_hooked_generator_raises_at_its_first_item_and_is_closed(upstream):
    closed = []

    async def count(limit):
        try:
            for number in range(limit):
                yield number
        finally:
            closed.append(limit)

    def check(limit):
        if limit < 0:
            raise ValueError("negative")

    async def use():
        refused, served = upstream.count(-1), upstream.count(3)
        with pytest.raises(ValueError, match="negative"):
            await anext(refused)
        assert await anext(served) == 0
        await served.aclose()
        assert closed == [3]

    upstream.count = count
    upstream.install("count", "before", check, "limit")
    assert inspect.isasyncgenfunction(upstream.count)
    asyncio.run(use())


@pytest.mark.slow
def test_each_tokenizer_worker_gets_the_hooks(model, tmp_path):
    """They are spawned, and sglang loads no plugin in them."""
    patient = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}  # a worker imports sglang anew
    with Server(model, tmp_path, "--tokenizer-worker-num 2", env=patient, quick=False) as server:
        assert len(server.generate([1, 2, 3], 2).output) == 2
        for _ in range(20):
            response = server.post("/generate", {"input_ids": [1], "return_routed_experts": True})
            assert response.status_code == 400 and "Hidden Decoding" in response.text


def test_the_folders_import_one_way():
    from sglang.srt import scale_seq

    package = Path(scale_seq.__file__).parent
    imports = defaultdict(set)
    for file in package.rglob("*.py"):
        part = file.relative_to(package).parts[0].removesuffix(".py")
        found = re.findall(
            r"^from sglang.srt.scale_seq(?:\.(\w+)| import (.+))", file.read_text(), re.M
        )
        imports[part] |= {name for pair in found for name in re.findall(r"\w+", " ".join(pair))} - {
            part
        }
    order = list(TopologicalSorter(imports).static_order())  # raises on a cycle
    assert order.index("kernels") < order.index("attention") < order.index("launch")

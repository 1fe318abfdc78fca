"""Check everything that a launch depends on, without loading a model."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from scale_seq.errors import ToolError, name_some
from scale_seq.install.status import State, read_status
from scale_seq.install.target import Target, find_target
from scale_seq.models.capacity import DEFAULTS, Flags, Host
from scale_seq.models.diagnosis import FAIL, OK, WARN, Diagnosis
from scale_seq.models.dry_run import check_flags
from scale_seq.models.gpu import Gpu, first_gpu
from scale_seq.models.model_checks import check_model, locate
from scale_seq.models.rules import cards
from scale_seq.stack.series import Release, Stack

_MIN_DRIVER = 580  # The first for CUDA 13, which the supported releases are built on.


def diagnose(
    stack: Stack,
    model: str | None,
    target_path: Path | None = None,
    card_gib: float | None = None,
    capability: float | None = None,
    flags: Flags = DEFAULTS,
    other_flags: Sequence[str] = (),
) -> Diagnosis:
    """`card_gib` and `capability` ask for the estimate on another card than this machine's."""
    diagnosis, gpu, target = Diagnosis(), None, None
    with diagnosis.checking("gpu"):
        gpu = first_gpu()
        _check_gpu(diagnosis, gpu, DEFAULTS if card_gib else flags)
    with diagnosis.checking("sglang"):
        target = _find_sglang(diagnosis, target_path, is_needed=not (model and card_gib))
        if target and (release := _check_stack(diagnosis, stack, target)):
            _check_kernels(diagnosis, release, target, FAIL if gpu else WARN)
    if model is not None:
        if gpu and not card_gib:
            card_gib, capability = gpu.memory_gib, capability or gpu.compute_capability
        # Without a word on the card, promise only what holds on the oldest that takes the flags.
        oldest = cards.ADA if flags.kv_cache_dtype == "fp8_e4m3" else cards.AMPERE
        card = _card(capability) if capability else cards.Card(oldest)
        host = Host(card_gib, card)
        with diagnosis.checking("model"):
            check_model(diagnosis, model, flags, host)
            if card_gib and (refusal := card.refusal(flags.kv_cache_dtype)):
                diagnosis.launch_command = None
                raise ToolError(refusal)
        if other_flags:
            command, diagnosis.launch_command = diagnosis.launch_command, None
            with diagnosis.checking("flags"):
                if (
                    target is None
                    or not (target.package / "srt/scale_seq/launch/dry_run.py").exists()
                ):
                    raise ToolError(
                        f"only a patched sglang can judge {other_flags[0]}. Install one and run "
                        "`scale-seq apply`, or leave the flag out."
                    )
                every = [*shlex.split(str(flags)), *other_flags]
                launched = locate(model)[1]
                if check_flags(diagnosis, target, launched, every, host, bool(gpu)) and command:
                    diagnosis.launch_command = f"{command} {shlex.join(other_flags)}"
    return diagnosis


def _card(capability: float) -> cards.Card:
    return cards.Card(divmod(round(10 * capability), 10))


def _find_sglang(diagnosis: Diagnosis, path: Path | None, is_needed: bool) -> Target | None:
    """Sizing a model for another machine needs no sglang on this one."""
    try:
        return find_target(path)
    except ToolError as error:
        if is_needed or path:
            raise
        diagnosis.add(WARN, "sglang", str(error))
        return None


def _check_gpu(diagnosis: Diagnosis, gpu: Gpu | None, flags: Flags) -> None:
    if gpu is None:
        diagnosis.add(WARN, "gpu", "none found; the server can run on the CPU, slowly")
        return
    diagnosis.add(OK, "gpu", f"{gpu.name}, {gpu.memory_gib:.1f} GiB, driver {gpu.driver}")
    card = _card(gpu.compute_capability)
    if refusal := card.refusal(flags.kv_cache_dtype):
        diagnosis.add(FAIL, "gpu", refusal)
    elif not card.is_hopper:
        diagnosis.add(
            WARN,
            "gpu",
            f"compute capability {gpu.compute_capability} is not Hopper's, so the default "
            "attention backend is Triton, not FlashAttention 3",
        )
    if int(gpu.driver.partition(".")[0]) < _MIN_DRIVER:
        diagnosis.add(WARN, "gpu", f"sglang's CUDA 13 builds need driver {_MIN_DRIVER} or later")


def _check_stack(diagnosis: Diagnosis, stack: Stack, target: Target) -> Release | None:
    status = read_status(stack, target)
    diagnosis.add(OK, "sglang", f"{status.release or 'unknown'} in {status.target}")
    levels = {State.APPLIED: OK, State.NO_RECEIPT: OK, State.OUTDATED: WARN}
    diagnosis.add(levels.get(status.state, FAIL), "stack", status.stack_in_words)
    if status.edited:
        diagnosis.add(WARN, "stack", f"edited since it was applied: {name_some(status.edited)}")
    return stack.releases.get(status.release or "")


def _check_kernels(diagnosis: Diagnosis, release: Release, target: Target, severity: str) -> None:
    # An installed sglang has its dependencies beside it; a source tree uses this environment's.
    search_path = [str(target.package.parent), *([] if target.installed_version() else sys.path)]
    for pin in map(Requirement, release.kernels):
        found = next(iter(distributions(name=pin.name, path=search_path)), None)
        if found and pin.specifier.contains(found.version, prereleases=True):
            diagnosis.add(OK, "kernels", f"{pin.name} {found.version}")
            continue
        state = f"is {found.version}" if found else "is not installed"
        diagnosis.add(
            severity,
            "kernels",
            f"{pin.name} {state}. On a GPU, sglang {release.version} needs `pip install {pin}`.",
        )

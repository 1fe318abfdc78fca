"""LoRA's flags, and the adapters that they name."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.compat import lora as compat
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.folders import CHANGED
from sglang.srt.scale_seq.lora import files
from sglang.srt.scale_seq.lora.adapter import Adapter, assemble, check_fits
from sglang.srt.scale_seq.model.layout import Layout, fused_named
from sglang.srt.scale_seq.rules.checkpoint import BadCheckpoint

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

_CHECKED = "_SGLANG_SCALE_SEQ_CHECKED_ADAPTERS"  # the workers inherit it


def check_before_start(args: ServerArgs, model_config: ModelConfig) -> None:
    """Spares a bad adapter the start of the workers. One on the Hub is left to them."""
    _check_room(args)
    given = _given_adapters(args.lora_paths)
    names = [name for name, _, _ in given]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise Refused(f"--lora-paths names {clash} twice; give each adapter its own NAME=PATH.")
    with _stopping("--lora-paths"):
        check_pinned(sum(pinned for _, _, pinned in given), getattr(args, compat.NUM_SLOTS))
    checked = {}
    for _, path, _ in given:
        if files.is_local(path):
            with loading(path):
                saved = files.read(path)
                fitted(saved, args, Layout(model_config.hf_config), torch.bfloat16)
            checked[path] = saved.folder, saved.checksum if args.dp_size > 1 else None
    os.environ[_CHECKED] = json.dumps(checked)


def read_as_checked(path: str) -> files.Saved:
    """From where a link pointed before the start. Replicas cannot compare what they read."""
    folder, checksum = json.loads(os.environ.get(_CHECKED, "{}")).get(path, (path, None))
    saved = files.read(folder)
    if checksum not in (None, saved.checksum):
        raise BadCheckpoint(CHANGED)
    return saved


def fitted(saved: files.Saved, args: Any, layout: Layout, dtype: torch.dtype) -> Adapter:
    adapter = assemble(saved.settings, saved.tensors, layout, dtype)
    check_fits(adapter, args.max_lora_rank, _targets(args))
    return adapter


def loading(path: str) -> AbstractContextManager[None]:
    return _stopping(f"cannot load the adapter {path}")


def room(args: Any, adapters: list[Adapter]) -> tuple[set[str], int]:
    """The projections and the rank to make room for. What no flag says, the first adapters do."""
    ranks = [factors.rank for adapter in adapters for factors in adapter.values()]
    return _targets(args) or set().union(*adapters), args.max_lora_rank or max(ranks)


def check_pinned(num_pinned: int, num_slots: int) -> None:
    if num_pinned and num_pinned >= num_slots:
        raise BadCheckpoint(
            f"{num_pinned} pinned adapters would leave none of {num_slots} slots for other "
            f"requests; pin fewer, or raise --{compat.NUM_SLOTS.replace('_', '-')}"
        )


def _targets(args: Any) -> set[str] | None:
    return fused_named(set(args.lora_target_modules)) if args.lora_target_modules else None


def _check_room(args: ServerArgs) -> None:
    if not (args.lora_paths or (args.max_lora_rank and args.lora_target_modules)):
        raise Refused(
            "--enable-lora must know how much room to make; add --lora-paths, or both "
            "--max-lora-rank and --lora-target-modules."
        )
    if args.max_lora_rank is not None and args.max_lora_rank < 1:
        raise Refused(f"--max-lora-rank {args.max_lora_rank} leaves no room; use 1 or more.")
    if _targets(args) == set():
        raise Refused("--lora-target-modules names none of the seven projections; use all.")


def _given_adapters(given: Any) -> list[tuple[str, str, bool]]:
    """The name, the path and whether it is pinned, from each form that sglang takes."""
    if isinstance(given, dict):
        return [(name, path, False) for name, path in given.items()]
    found = []
    for entry in given or ():
        if isinstance(entry, str):
            found.append((entry.split("=", 1)[0], entry.split("=", 1)[-1], False))
        elif isinstance(entry, dict) and entry.keys() >= {"lora_name", "lora_path"}:
            found.append((entry["lora_name"], entry["lora_path"], bool(entry.get("pinned"))))
    return found


@contextmanager
def _stopping(subject: str) -> Iterator[None]:
    try:
        yield
    except BadCheckpoint as error:
        raise Refused(f"{subject}: {error}.") from None

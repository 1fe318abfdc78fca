"""Whether a run fits the memory and the disk, and how much of each it takes."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from scale_seq.drafts.options import Options
from scale_seq.drafts.ranks import Ranks
from scale_seq.drafts.samples import MOST_NEW_TOKENS, MOST_PROMPT_TOKENS
from scale_seq.drafts.target import Target
from scale_seq.drafts.unrolling import PASSES
from scale_seq.errors import ToolError
from scale_seq.models.rules import checkpoint
from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import Layout

_LONGEST = MOST_PROMPT_TOKENS + MOST_NEW_TOKENS
_BATCH_TOKENS = {True: (8192, 4096, 2048), False: (1024,)}  # on a GPU, and not
_WORKING_BYTES = 24  # of a weight: itself, its gradient, rounded copies, and the optimiser's
_CHECKPOINT_BYTES = 12
_LEAST_SAMPLES = 8  # of the longest kind, for each rank


@dataclass(frozen=True)
class Resources:
    batch_tokens: int
    token_bytes: int  # of its states
    states_bytes: float  # that the disk may hold
    checkpoint_bytes: int

    @classmethod
    def check(
        cls, options: Options, ranks: Ranks, target: Target, layout: Layout, held_bytes: int
    ) -> Resources:
        """`held_bytes` are the states from earlier runs."""
        item_bytes = 2 if ranks.on_gpu else 4
        num_weights = sum(map(math.prod, layout.shapes().values()))
        token_bytes = item_bytes * (len(layout.tapped_layers) + 1) * target.config.hidden_size + 8
        checkpoint_bytes = _CHECKPOINT_BYTES * num_weights
        least = _LEAST_SAMPLES * _LONGEST * token_bytes * ranks.size
        return cls(
            _batch_tokens(options, ranks, target, layout, num_weights, item_bytes),
            token_bytes,
            _states_bytes(options, held_bytes, least, 2.5 * checkpoint_bytes),
            checkpoint_bytes,
        )


def _batch_tokens(
    options: Options, ranks: Ranks, target: Target, layout: Layout, num_weights: int, item: int
) -> int:
    """The server and the trainer take turns, so each may have all the memory."""
    layer = layout.layer
    attended = layer.num_attention_heads * layer.head_dim
    widths = 4 * layer.intermediate_size + 12 * (layer.hidden_size + attended)
    token_bytes = item * (PASSES * (widths + 2 * layout.vocab_size) + 2 * layout.vocab_size)
    fixed = _WORKING_BYTES * num_weights + item * layer.vocab_size * layer.hidden_size
    serving = 0
    if (
        not options.server_flags
    ):  # which may quantise or split the model, and then the server judges
        tables = checkpoint.table_names(target.config) if ranks.on_gpu else ()
        kept = [stored for name, stored in target.source.tensors.items() if name not in tables]
        serving = sum(stored.num_bytes for stored in kept) * item // 2
    free = psutil.virtual_memory().available // ranks.on_this_host
    free = torch.cuda.mem_get_info()[0] if ranks.on_gpu else free
    for size in _BATCH_TOKENS[ranks.on_gpu]:
        if (needed := max(fixed + max(size, _LONGEST) * token_bytes, serving)) < free:
            return size
    raise ToolError(
        f"This needs about {needed / 1e9:.1f} GB of memory on {ranks.device}, which has "
        f"{free / 1e9:.1f} GB free. Free some, or use a larger machine."
    )


def _states_bytes(options: Options, held: int, least: int, for_the_draft: float) -> float:
    place: Path = next(folder for folder in options.out.parents if folder.exists())
    free = shutil.disk_usage(place).free
    room = free + held - for_the_draft
    wanted = room / 2 if options.disk_gb is None else options.disk_gb * 1e9
    if options.disk_gb is not None and wanted < least:
        raise ToolError(f"--disk holds too few answers. Give it {least / 1e9:.2g} GB or more.")
    if not least <= wanted <= room:
        needed = (2 * least if options.disk_gb is None else wanted) + for_the_draft - held
        raise ToolError(
            f"This needs {needed / 1e9:.1f} GB in {place}, which has {free / 1e9:.1f} GB free. "
            "Make room, lower --disk, or put OUT on another disk."
        )
    return wanted

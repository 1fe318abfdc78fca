"""The draft that training starts from: a new one, or the user's."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scale_seq.drafts.target import Target
from scale_seq.errors import ToolError
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import ARCHITECTURE, Layout, Tensors
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.states.taps import usual_layers

_VOCAB_SIZE = 32_000
# Shorter than most samples, so that a long context shows the draft no distance that is new to it.
_WINDOW = 512
_COPIED = (
    *("vocab_size", "hidden_size", "intermediate_size", "head_dim", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


class _Given(DraftFiles):
    way_out = "give --init an EAGLE3 draft for a model of this shape, or leave it out"


def given_draft(path: str, target: Target, device: str) -> tuple[Layout, Tensors]:
    try:
        files = _Given("EAGLE3", path, target.config)
        files.check(1, device)
    except Refused as refusal:
        raise ToolError(f"T{refusal.reasons[0][1:]}") from None
    assert files.eagle is not None
    return files.eagle, files.tensors()


def fingerprint(tensors: Tensors | None) -> str | None:
    first_row = tensors["fc.weight"][0].float().numpy() if tensors else None
    return None if first_row is None else hashlib.sha256(first_row.tobytes()).hexdigest()


def new_layout(target: Target) -> Layout:
    """EAGLE 3.1, in the format of SpecForge and sglang."""
    depth = target.config.num_hidden_layers
    layers = usual_layers(depth) if depth > 6 else [0, depth // 2, depth]
    fields: dict[str, Any] = {
        "architectures": [ARCHITECTURE],
        "model_type": "llama",
        "dtype": "bfloat16",
        **{name: getattr(target.config, name) for name in _COPIED},
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_theta": 10_000.0,
        "sliding_window": _WINDOW,
        "layer_types": ["sliding_attention"],
        "draft_vocab_size": min(_VOCAB_SIZE, target.config.vocab_size),
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": [index - 1 for index in layers],
        },
    }
    return Layout.read(fields, depth)


def new_tensors(layout: Layout, target: Target, token_counts: NDArray[np.int64]) -> Tensors:
    """It proposes the commonest tokens, with the model's own head. Every rank gets the same."""
    commonest = np.argsort(-token_counts, kind="stable")[: layout.vocab_size]
    ids, generator = torch.from_numpy(np.sort(commonest)), torch.Generator().manual_seed(0)
    tensors = {
        "d2t": ids - torch.arange(len(ids)),
        "lm_head.weight": target.head()[ids],
        "norm.weight": target.norm_weight(),
    }
    for name, shape in layout.shapes().items():
        if name in tensors:
            continue
        if len(shape) == 1:
            tensors[name] = torch.ones(shape)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = torch.zeros(shape)
        else:
            tensors[name] = torch.empty(shape).normal_(0, shape[1] ** -0.5, generator=generator)
    return tensors

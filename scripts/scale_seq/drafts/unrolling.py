"""Every chain that a draft could start in a batch, worked out at once (EAGLE3, arXiv 2503.01840).

In pass k, row r is the chain that started at row r - k. It reads the draft's own state from the row
before. It attends to the first pass's keys up to its start, and to its own chain's keys.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding, pad, scaled_dot_product_attention

from scale_seq.drafts.samples import Batch
from sglang.srt.scale_seq.speculation.drafts.eagle3.network import Network

PASSES = 3  # as in the server's default chain
# cuDNN's would compile again for each length.
_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def unroll(network: Network, table: torch.Tensor, batch: Batch) -> Iterator[torch.Tensor]:
    """Each pass's logits in the answers' rows, for the token after the row's own."""
    num_samples, num_rows = len(batch.tokens), batch.tokens.shape[1] - 1
    attention = _Attention(network, num_samples, torch.arange(num_rows, device=table.device))
    embedded = embedding(batch.tokens[:, 1:].flatten(), table)
    states = network.read(batch.tapped[:, :-1, :-1].flatten(0, 1).to(table.dtype))
    for _ in range(PASSES):
        states = network.layer(states, embedded, attention)
        yield network.logits(states.index_select(0, batch.answer_rows))
        states = pad(states.unflatten(0, (num_samples, -1)), (0, 0, 1, -1)).flatten(0, 1)


def accepted_lengths(proposed: torch.Tensor, batch: Batch) -> list[int]:
    """Of each step that a server would take. `proposed` is [passes, the answers' rows]."""
    num_rows, rows = batch.tokens.shape[1] - 1, batch.answer_rows.tolist()
    following = pad(batch.tokens[:, 2:], (0, 1)).flatten()[batch.answer_rows]
    hits, lengths, index = (proposed == following).tolist(), [], 0
    known = {row for row in rows if (row + 1) % num_rows} & {row - 1 for row in rows}
    while index < len(rows):
        if rows[index] not in known:  # an answer's last token was not saved
            index += 1
            continue
        count = 0
        while count < PASSES and rows[index + count] in known and hits[count][index + count]:
            count += 1
        is_cut = count < PASSES and rows[index + count] not in known
        lengths += [] if is_cut else [count]
        index += count + 1
    return lengths


class _Attention:
    def __init__(self, network: Network, num_samples: int, rows: torch.Tensor) -> None:
        self._network, self._num_samples, self._behind = network, num_samples, rows[:, None] - rows
        self._window = network.layout.window or len(rows)
        self._rotations = network.rotations(rows).repeat(num_samples, 1, 1)
        self._keys: list[torch.Tensor] = []
        self._values: list[torch.Tensor] = []

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            each.unflatten(0, (self._num_samples, -1)).transpose(1, 2)
            for each in self._network.rotated(heads, self._rotations)
        )
        earlier, behind = len(self._keys), self._behind
        self._keys.append(k)
        self._values.append(v)
        visible = [behind >= earlier, *(behind == each for each in reversed(range(earlier)))]
        mask = torch.cat([each & (behind < self._window) for each in visible], dim=1)
        k, v = (
            torch.cat(parts, dim=2).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
            for parts in (self._keys, self._values)
        )
        with sdpa_kernel(_KERNELS):
            return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1)

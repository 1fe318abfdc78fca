"""NGRAM: propose what followed the last time that the request's text ended as it does now."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from sglang.srt.scale_seq.speculation.drafts.base import Draft

_MATCH_TOKENS = 8


class NgramDraft(Draft):
    def propose(self, rows: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
        return continuation(self.sequences.tokens[rows], lengths, count)


def continuation(tokens: torch.Tensor, newest: torch.Tensor, count: int) -> torch.Tensor:
    """What follows the longest earlier match of each row's ending, and the latest among equals.

    `tokens` is [requests, positions], and holds anything beyond each row's `newest` position.
    """
    newest, device = newest[:, None], tokens.device
    positions = torch.arange(tokens.shape[1], device=device)
    padded = pad(tokens, (_MATCH_TOKENS - 1, 0), value=-1)
    places = torch.arange(_MATCH_TOKENS, device=device)
    ending = padded.gather(1, newest + places)
    matches = padded.unfold(1, _MATCH_TOKENS, 1) == ending[:, None]
    # A token outweighs all before it together, so the longest unbroken match scores highest.
    scores = (matches.to(torch.uint8) << places.to(torch.uint8)).sum(-1)
    ranks = (scores * len(positions) + positions) * (positions < newest)
    match = ranks.argmax(-1, keepdim=True)
    # A continuation that reaches the present repeats itself.
    offsets = torch.arange(count, device=device) % (newest - match)
    return tokens.gather(1, match + 1 + offsets).long()

"""What training needs of the model: its first table, and the way from a last state to logits."""

from __future__ import annotations

import hashlib
import json

import torch
from safetensors import safe_open
from torch.nn.functional import rms_norm

from scale_seq.models.rules import checkpoint
from scale_seq.models.source import Source

_NORM = "model.norm.weight"


class Target:
    def __init__(self, source: Source) -> None:
        self.source, self.config = source, source.config

    def table(self) -> torch.Tensor:
        return self._read(checkpoint.FIRST_TABLE)

    def head(self) -> torch.Tensor:
        return self.table() if self.config.tie_word_embeddings else self._read(checkpoint.HEAD)

    def norm_weight(self) -> torch.Tensor:
        return self._read(_NORM)

    def fingerprint(self) -> str:
        """Of each matrix's first row, which is enough to tell a fine-tune from its base."""
        digest = hashlib.sha256(json.dumps(sorted(self.source.tensors)).encode())
        for name, stored in sorted(self.source.tensors.items()):
            with safe_open(stored.file, framework="pt") as reader:
                if len((entry := reader.get_slice(name)).get_shape()) == 2:
                    digest.update(entry[:1].contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def _read(self, name: str) -> torch.Tensor:
        with safe_open(self.source.tensors[name].file, framework="pt") as reader:
            return reader.get_tensor(name)


class Teacher:
    """The model's distribution over the draft's vocabulary."""

    def __init__(
        self, target: Target, ids: torch.Tensor, temperature: float, dtype: torch.dtype
    ) -> None:
        head = target.head()[ids.cpu()].to(ids.device).float()
        self._head = (head * target.norm_weight().to(head) / temperature).to(dtype)
        self._eps = target.config.rms_norm_eps

    def __call__(self, final_states: torch.Tensor) -> torch.Tensor:
        normed = rms_norm(final_states, final_states.shape[1:], eps=self._eps)
        return (normed @ self._head.T).softmax(-1)

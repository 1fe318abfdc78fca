"""A draft model's KV: one row for each of the target's slots, and a backend that reads it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.scale_seq.attention.base import RowBackend
from sglang.srt.scale_seq.attention.choice import backend_class
from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class DraftPool:
    """The slots are the target's, so a cached prefix has its draft KV, and frees it too."""

    def __init__(self, files: DraftFiles, runner: ModelRunner) -> None:
        self.runner, config = runner, files.config
        self.num_heads, self.head_num = files.heads(runner.server_args.tp_size)
        self.head_dim = config.head_dim
        self.num_slots = runner.token_to_kv_pool.size + runner.page_size
        shape = (config.num_hidden_layers, 2, self.num_slots, self.head_num, config.head_dim)
        self.kv = torch.zeros(shape, dtype=runner.dtype, device=runner.device)

    def get_kv_buffer(self, layer_id: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.kv[layer_id, 0], self.kv[layer_id, 1]

    def make_backend(self) -> RowBackend:
        """Of the target's kind, but unquantised. A backend reads its sizes from a runner."""
        runner = self.runner
        stand_in: Any = SimpleNamespace(
            model_config=SimpleNamespace(
                rows_per_token=1,
                num_attention_heads=self.num_heads * runner.server_args.tp_size,
                head_dim=self.head_dim,
                get_num_kv_heads=lambda _: self.head_num,
            ),
            server_args=runner.server_args,
            device=runner.device,
            dtype=runner.dtype,
            kv_cache_dtype=runner.dtype,
            page_size=runner.page_size,
            token_to_kv_pool=self,
            req_to_token_pool=runner.req_to_token_pool,
        )
        return backend_class(compat_args.view(runner.server_args).attention_backend, runner.dtype)(
            stand_in
        )

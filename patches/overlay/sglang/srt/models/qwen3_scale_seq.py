"""Qwen3 with Hidden Decoding: a token enters as n rows, and its last row reaches the head."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PretrainedConfig

from sglang.srt.distributed.parallel_state import get_pp_group
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.scale_seq.config import labels_of, num_streams
from sglang.srt.scale_seq.model import weights as weight_io
from sglang.srt.scale_seq.model.embedding import StreamEmbedding
from sglang.srt.scale_seq.model.layer import RowLayer
from sglang.srt.scale_seq.model.projections import Residual
from sglang.srt.scale_seq.model.quantised.methods import by_module
from sglang.srt.scale_seq.model.rope import RowRotations

if TYPE_CHECKING:
    from sglang.srt.layers.quantization.base_config import QuantizationConfig


class Qwen3ScaleSeqModel(nn.Module):
    """The body. It takes and returns tokens, because prefill graphs call it directly."""

    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None) -> None:
        super().__init__()
        stage = get_pp_group()
        self.hidden_size = config.hidden_size
        self.token_width = num_streams(config) * config.hidden_size
        self.start_layer, self.end_layer = get_pp_indices(
            config.num_hidden_layers, stage.rank_in_group, stage.world_size
        )
        self.embed_tokens = (
            StreamEmbedding(num_streams(config), config.vocab_size, config.hidden_size)
            if stage.is_first_rank
            else None
        )
        self.rotations = RowRotations(config)
        quant_configs = by_module(config, quant_config)
        self.layers = nn.ModuleList(
            RowLayer(config, index, quant_configs, f"model.layers.{index}")
            if self.start_layer <= index < self.end_layer
            else PPMissingLayer()
            for index in range(config.num_hidden_layers)
        )
        for layer, following in pairwise(
            each for each in self.layers if isinstance(each, RowLayer)
        ):
            layer.precede(following)
        self.norm = (
            RMSNorm(config.hidden_size, eps=config.rms_norm_eps) if stage.is_last_rank else None
        )

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[tokens, n * hidden], the form of `input_embeds`. A later stage never reads its own."""
        if self.embed_tokens is None:
            dtype = self.layers[self.start_layer].input_layernorm.weight.dtype
            return input_ids.new_empty(len(input_ids), self.token_width, dtype=dtype)
        return self.embed_tokens(input_ids).view(len(input_ids), self.token_width)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        input_embeds: torch.Tensor | None = None,
        pp_proxy_tensors: PPProxyTensors | None = None,
    ) -> torch.Tensor | PPProxyTensors:
        if self.embed_tokens is None:
            assert pp_proxy_tensors is not None
            rows = pp_proxy_tensors["hidden_states"].view(-1, self.hidden_size)
        elif input_embeds is None:
            rows = self.embed_tokens(input_ids)
        else:
            rows = input_embeds.view(-1, self.hidden_size)
        rows = self.run_layers(rows, positions, forward_batch, self.start_layer, self.end_layer)
        if self.norm is None:
            return PPProxyTensors({"hidden_states": rows.view(len(positions), -1)})
        return self.norm(rows)  # [tokens, hidden]

    def run_layers(
        self,
        rows: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        start: int,
        end: int,
    ) -> torch.Tensor:
        residual, rotations = Residual(rows), self.rotations(positions)
        for index in range(start, end):
            residual = self.layers[index](residual, rotations, forward_batch)
        return residual.rows


class Qwen3ScaleSeqForCausalLM(nn.Module):
    def __init__(
        self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None
    ) -> None:
        super().__init__()
        self.config, self.quant_config = config, quant_config
        self.model = Qwen3ScaleSeqModel(config, quant_config)
        self.start_layer, self.end_layer = self.model.start_layer, self.model.end_layer
        is_last, num_labels = get_pp_group().is_last_rank, len(labels_of(config))
        # A tied head is a copy: its table may be in host memory, or on another stage.
        self.lm_head = (
            ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
            if is_last and not num_labels
            else PPMissingLayer()
        )
        self.score = (
            nn.Linear(config.hidden_size, num_labels, bias=False)
            if is_last and num_labels
            else None
        )
        self.logits_processor = LogitsProcessor(config)
        self.pooler = Pooler(pooling_type=PoolingType.LAST, normalize=not num_labels)

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        input_embeds: torch.Tensor | None = None,
        get_embedding: bool = False,
        pp_proxy_tensors: PPProxyTensors | None = None,
    ) -> Any:
        states = self.model(input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors)
        if isinstance(states, PPProxyTensors):
            return states
        if get_embedding:
            return self.pooler(self.score(states) if self.score else states, forward_batch)
        return self.logits_processor(input_ids, states, self.lm_head, forward_batch)

    @torch.no_grad()
    def forward_split_prefill(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        split_interval: tuple[int, int],
        input_embeds: torch.Tensor | None = None,
    ) -> Any:
        """Runs the layers [start, end). The rows wait in the batch until the last call."""
        body, (start, end) = self.model, split_interval
        if start == 0:
            embeds = body.embed(input_ids) if input_embeds is None else input_embeds.clone()
            if forward_batch.replace_embeds is not None:  # sglang applies these only to `forward`
                embeds[forward_batch.replace_positions] = forward_batch.replace_embeds
            forward_batch.hidden_states = embeds.view(-1, body.hidden_size)
        rows = body.run_layers(forward_batch.hidden_states, positions, forward_batch, start, end)
        forward_batch.hidden_states = rows
        if end < body.end_layer:
            return None
        assert body.norm is not None, "sglang splits no prefill of a pipeline"
        return self.logits_processor(input_ids, body.norm(rows), self.lm_head, forward_batch)

    def get_input_embeddings(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.model.embed

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        weight_io.load(self, weights)

    def get_weights_by_name(self, name: str, truncate_size: int, tp_size: int) -> list[Any]:
        if tp_size > 1 or get_pp_group().world_size > 1 or self.quant_config is not None:
            raise ValueError("weights can be read only without TP, PP and quantization")
        return list(weight_io.read(self, name)[:truncate_size].float().tolist())


EntryClass = Qwen3ScaleSeqForCausalLM

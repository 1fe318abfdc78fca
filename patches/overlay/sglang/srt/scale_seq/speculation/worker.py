"""The worker that the scheduler hands each batch to when speculation is on."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE as KV_CACHE
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.runner.base_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.runtime_context import get_exec
from sglang.srt.scale_seq import switches
from sglang.srt.scale_seq.speculation import sampling
from sglang.srt.scale_seq.speculation.drafts.base import Draft
from sglang.srt.scale_seq.speculation.drafts.eagle3.draft import Eagle3Draft
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles
from sglang.srt.scale_seq.speculation.drafts.ngram import NgramDraft
from sglang.srt.scale_seq.speculation.drafts.standalone import StandaloneDraft
from sglang.srt.scale_seq.speculation.pacing import Pacing, chain_widths
from sglang.srt.scale_seq.speculation.sequences import Sequences
from sglang.srt.scale_seq.speculation.step import Step
from sglang.srt.scale_seq.speculation.step_time import StepTime
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

# Of a step that speculates. Beyond these it is bound by arithmetic, and a chain gains nothing.
_MAX_ROWS = 1024
_MAX_TOKENS = 256


class Carried(SpecInput):
    """What sglang carries from step to step. Only `future_indices` matters: see `Sequences`."""

    draft_token_num = 1
    future_indices: torch.Tensor | None = None

    def __init__(self, placeholder: torch.Tensor) -> None:
        super().__init__(SpecInputType.NGRAM_VERIFY)
        self.accept_tokens = self.accept_lens = placeholder

    def filter_batch(self, new_indices: torch.Tensor, **_: Any) -> None:
        if self.future_indices is not None:
            self.future_indices = self.future_indices[new_indices]

    def merge_batch(self, other: Any) -> None:
        if self.future_indices is not None:
            self.future_indices = torch.cat([self.future_indices, other.future_indices])


class ChainWorker(BaseSpecWorker):
    applies_min_p = True

    def __init__(self, args: ServerArgs, target_worker: TpModelWorker) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = runner = target_worker.model_runner
        self.chain_tokens = args.speculative_num_draft_tokens
        self.draft = _load_draft(args, runner)
        self.num_streams = runner.model_config.rows_per_token
        costs = (self.draft.token_cost, self.draft.catch_up_cost)
        self.pacing = Pacing(StepTime.of(runner), self.chain_tokens, *costs)
        self.has_host_cache = args.enable_hierarchical_cache
        self.always = switches.always_speculates()

    def alloc_memory_pool(self, **pools: Any) -> None:
        super().alloc_memory_pool(**pools)
        self.sequences = Sequences(self.model_runner, self.chain_tokens)
        with self.model_runner.memory_saver_adapter.region(KV_CACHE):
            self.draft.allocate(self.sequences)

    def init_attention_backends(self) -> None:
        runner, most = self.model_runner, len(self.sequences.tokens) - 1
        tokens = min(_MAX_ROWS // self.num_streams, _MAX_TOKENS)
        widths = [self.chain_tokens] if self.always else chain_widths(self.chain_tokens)
        self.steps = {1: Step(runner, self.draft, 1, most)}
        for width in widths:
            self.steps[width] = Step(runner, self.draft, width, min(max(tokens // width, 1), most))
        logger.info(
            "Hidden Decoding: speculating with chains of %d tokens, for up to %d requests at once.",
            self.chain_tokens,
            self.steps[self.chain_tokens].max_requests,
        )

    def init_cuda_graphs(self) -> None:
        runner = self.model_runner
        if runner.device == "cpu" or get_exec().graph.cuda_graph_config.decode.backend != "full":
            return
        sizes, _ = get_batch_sizes_to_capture(runner)
        memory = torch.cuda.graph_pool_handle()
        for step in self.steps.values():
            step.capture(sorted({min(size, step.max_requests) for size in sizes}), memory)

    @torch.no_grad()
    def forward_batch_generation(
        self,
        batch: ScheduleBatch,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        pp_proxy_tensors: None = None,
    ) -> GenerationBatchResult:
        result = self._decode(batch) if batch.forward_mode.is_decode() else self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        result.next_draft_input = Carried(result.new_seq_lens.int())
        return result

    def on_verify_complete_cpu(
        self, num_correct_drafts_per_req: list[int], batch_size: int = 0
    ) -> None:
        self.pacing.earn(num_correct_drafts_per_req)

    def pool_tensors(self) -> list[torch.Tensor]:
        """What a release of the KV cache takes. The draft's weights stay."""
        return self.draft.pool_tensors()

    def update_weights_from_tensor(self, request: Any) -> Any:
        """Before 1.0.1, sglang sends this here alone. An update never changes the draft."""
        return self.target_worker.update_weights_from_tensor(request)

    def update_weights_from_disk(self, _: Any) -> tuple[bool, str]:
        """Before 1.0.1, sglang sends this here once the target has taken it."""
        return True, "Succeeded to update model weights."

    update_weights_from_ipc = update_weights_from_disk

    def _prefill(self, batch: ScheduleBatch) -> GenerationBatchResult:
        self.sequences.admit(batch)
        self.draft.skip(batch.out_cache_loc)
        if self.has_host_cache:
            self._forget_loaded(batch)
        if riders := len(batch.decoding_reqs or ()):  # of a mixed chunk
            rows, lengths = batch.req_pool_indices[-riders:], batch.seq_lens[-riders:]
            batch.input_ids[-riders:] = self.sequences.tokens[rows, lengths - 1]
        result = self.target_worker.forward_batch_generation(batch)
        # After a chunk that is not the last, the next `admit` writes over this.
        self.sequences.write(batch.req_pool_indices, batch.seq_lens, result.next_token_ids[:, None])
        result.new_seq_lens = batch.seq_lens
        return result

    def _forget_loaded(self, batch: ScheduleBatch) -> None:
        """The host cache holds only the target's KV."""
        rows = batch.req_pool_indices_cpu.tolist()
        for req, row, end in zip(batch.reqs, rows, batch.prefix_lens, strict=True):
            if req.host_hit_length and req not in (batch.decoding_reqs or ()):
                self.draft.forget(
                    self.sequences.slots[row, max(end - req.host_hit_length, 0) : end]
                )

    def _decode(self, batch: ScheduleBatch) -> GenerationBatchResult:
        rows, lengths = batch.req_pool_indices, batch.seq_lens
        count = len(rows)
        step = self.steps[self._choose_width(batch)]
        if step.width > 1:
            self.draft.catch_up(rows, lengths)
        scored = step.score(batch)
        if step.width == 1:
            self.draft.skip(scored.slots.flatten())
        drawn = sampling.draw(self.model_runner, batch, self.sequences, scored)
        self.sequences.write(rows, lengths + 1, drawn.tokens)
        return GenerationBatchResult(
            logits_output=drawn.output,
            next_token_ids=drawn.tokens.flatten(),
            accept_lens=drawn.num_kept,
            new_seq_lens=lengths + drawn.num_kept,
            speculative_num_draft_tokens=step.width,
            can_run_cuda_graph=step.has_graph(count),
        )

    def _choose_width(self, batch: ScheduleBatch) -> int:
        count = len(batch.reqs)
        widths = [w for w, step in self.steps.items() if w > 1 and count <= step.max_requests]
        if self.always:
            return max(widths, default=1)
        kv_tokens = sum(req.seqlen for req in batch.reqs) if widths else 0
        return self.pacing.choose(widths, count, kv_tokens)


def _load_draft(args: ServerArgs, runner: ModelRunner) -> Draft:
    if not args.speculative_draft_model_path:
        return NgramDraft()
    files = DraftFiles.of(args, runner.model_config.hf_config)
    if files.eagle:
        return Eagle3Draft(files, runner, args.speculative_num_draft_tokens)
    return StandaloneDraft(files, runner)

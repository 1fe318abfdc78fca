"""Where speculation joins sglang. Every server imports this file, so it imports little.

sglang's workers verify trees, and bring a second model runner for a draft. Ours keeps its draft
to itself. So whatever the algorithm, the scheduler and the runner are told that it is NGRAM,
the one for which they assume no draft model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.speculation.drafts.files import DraftFiles

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs


def _speculates(owner: Any) -> bool:
    has_algorithm = bool(owner.server_args.speculative_algorithm)
    return has_algorithm and owner.model_config.is_scale_seq


def hide_draft(owner: Scheduler | ModelRunner) -> None:
    if _speculates(owner):
        owner.spec_algorithm = type(owner.spec_algorithm).NGRAM


def hide_draft_config(proceed: Callable[[], None], scheduler: Scheduler) -> None:
    if _speculates(scheduler):
        scheduler.spec_algorithm = type(scheduler.spec_algorithm).NONE
    proceed()
    hide_draft(scheduler)


def create_worker(proceed: Callable[[], None], scheduler: Scheduler) -> None:
    if not _speculates(scheduler):
        proceed()
        return
    from sglang.srt.scale_seq.speculation.worker import ChainWorker

    args = compat_args.view(scheduler.server_args)
    scheduler.draft_worker = ChainWorker(args, scheduler.tp_worker)
    scheduler.external_corpus_manager = None


def price_draft(pricing: Any, pool: Any) -> None:
    if _speculates(pool) and pool.server_args.speculative_draft_model_path:
        args, target = compat_args.view(pool.server_args), pool.model_config
        values = DraftFiles.of(args, target.hf_config).slot_values(args.tp_size)
        pricing._cell_size += values * target.dtype.itemsize


def leave_room(scheduler: Scheduler) -> None:
    """A request holds the slots of two chains in advance, and must fit the pool with them."""
    if _speculates(scheduler):
        room = scheduler.max_total_num_tokens - 2 * scheduler.draft_worker.chain_tokens
        scheduler.max_req_len = min(scheduler.max_req_len, room)
        scheduler.max_req_input_len = min(scheduler.max_req_input_len, room - 1)


def widen_rows(proceed: Callable[[], int]) -> int:
    """Of the table of slots, by a second chain."""
    return proceed() + int(get_spec().speculative_num_draft_tokens or 0)


def reserve_no_output(manager: TokenizerManager) -> None:
    if _speculates(manager):
        manager.num_reserved_tokens = 0


def skip_graphs(proceed: Callable[[], Any], runner: ModelRunner) -> Any:
    if not _speculates(runner):
        return proceed()
    from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture

    return GraphCapture(runner=None, memory_phase="decode", memory_usage_gb=0, capture_time=0)


def keep_overlap(proceed: Callable[[], None], server_args: ServerArgs) -> None:
    if not compat_args.model_config(server_args).is_scale_seq:
        proceed()


def never_wait(scheduler: Scheduler) -> None:
    if _speculates(scheduler):
        scheduler.future_map.needs_cpu_seq_lens = False


def finish_at_first_stop(proceed: Callable[..., None], req: Any, num_new: int) -> None:
    """Judge a step's tokens one by one, as if each had had a step of its own."""
    if num_new <= 1 or req.to_finish or req.finished():
        proceed()
        return
    new_tokens, grammar = req.output_ids[-num_new:], req.grammar
    del req.output_ids[-num_new:]
    for count, token in enumerate(new_tokens, 1):
        req.output_ids.append(token)
        req.grammar = grammar if count == num_new else None  # it has read them all already
        proceed(new_accepted_len=1)
        if req.finished() and req.finished_len is None:
            req.finished_len = len(req.output_ids)
    count_only_kept_reasoning(req)


def count_only_kept_reasoning(req: Any) -> None:
    """A step's tokens may go on past the reply's end."""
    if req.finished_len is not None:
        req.reasoning_tokens = min(req.reasoning_tokens, req.finished_len)

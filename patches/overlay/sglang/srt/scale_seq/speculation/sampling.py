"""Which tokens of a chain are kept.

sglang's own sampler draws a token at every place of the chain, from the target's logits there.
A drafted token stands if it is the one drawn at the place before it. So every token that is kept
was drawn from the target's distribution after the tokens before it, whatever the draft proposed.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.scheduler import penalties
from sglang.srt.scale_seq.speculation.sequences import Sequences
from sglang.srt.scale_seq.speculation.step import Scored

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

_HAS_PIPELINE = within(">=1.0.1")  # which applies penalties and grammars along a chain

if within(">=1.0.1"):
    from sglang.srt.sampling.host_verify_tree import HostVerifyTree
    from sglang.srt.sampling.verify_rows import VerifyRows
_BY_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seed", "sampling_seeds")


class Drawn(NamedTuple):
    tokens: torch.Tensor  # [requests, width]
    num_kept: torch.Tensor  # [requests], from 1 to the width
    output: LogitsProcessorOutput  # with the log-probabilities


def draw(runner: ModelRunner, batch: ScheduleBatch, sequences: Sequences, scored: Scored) -> Drawn:
    count, width = scored.chains.shape
    output = LogitsProcessorOutput(next_token_logits=scored.logits)
    if _HAS_PIPELINE:
        _adjust_by_pipeline(runner, batch, scored, output)
    else:
        _adjust(batch, sequences, scored)
    info = batch.sampling_info
    widened = {
        name: _widen(getattr(info, name), width) for name in _BY_REQUEST if hasattr(info, name)
    }
    tokens = runner.sampler(
        output,
        dataclasses.replace(info, **widened),
        batch.return_logprob,
        _widen(batch.top_logprobs_nums, width),
        _widen(batch.token_ids_logprobs, width),
        scored.positions.flatten(),
    ).view(count, width)
    agrees = tokens[:, :-1] == scored.chains[:, 1:]
    num_kept = agrees.cumprod(-1).sum(-1) + 1
    if _HAS_PIPELINE and info.penalties is not None:
        info.penalties.commit(tokens, accept_mask=sequences.counting[:width] < num_kept[:, None])
    if batch.return_logprob:
        output.next_token_logprobs = output.next_token_logprobs.view(count, width)
    return Drawn(tokens, num_kept, output)


def _widen(values: Any, width: int) -> Any:
    """From one entry a request to one for each place of its chain."""
    if values is None or width == 1:
        return values
    if isinstance(values, torch.Tensor):
        return values.repeat_interleave(width, dim=0)
    return [value for value in values for _ in range(width)]


def _adjust_by_pipeline(
    runner: ModelRunner, batch: ScheduleBatch, scored: Scored, output: LogitsProcessorOutput
) -> None:
    stages = runner.sampling_pipeline.bind_verify(batch, VerifyRows.block(scored.chains))
    tree = HostVerifyTree.from_block(scored.chains) if stages.needs_host_tree else None
    output.next_token_logits, _ = stages.adjust(output, host_tree=tree, barrier=None)


def _adjust(batch: ScheduleBatch, sequences: Sequences, scored: Scored) -> None:
    """Penalties, the grammar and the bias, as at each place of the chain."""
    info = batch.sampling_info  # this step's own copy
    if penalties.are_asked_for(batch.reqs):
        reqs = _widen(batch.reqs, scored.chains.shape[1])
        penalties.apply(scored.logits, reqs, _outputs(batch, sequences, scored))
    info.logit_bias = _widen(info.logit_bias, scored.chains.shape[1])
    info.grammar_mask = None
    if within("<1.0.1") and batch.has_grammar:  # a later release takes `_adjust_by_pipeline`
        from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask

        info.grammar_mask = build_grammar_vocab_mask(
            reqs=batch.reqs,
            tree=GrammarTree.from_linear_chain(scored.chains),
            sampling_info=info,
            device=scored.logits.device,
            barrier=None,
        )
    info.apply_logits_bias(scored.logits)


def _outputs(batch: ScheduleBatch, sequences: Sequences, scored: Scored) -> penalties.Outputs:
    """Before each place of each chain. The host may be one chain behind, so the device counts."""
    rows = batch.req_pool_indices
    sequences.write(rows, batch.seq_lens, scored.chains)  # the drawn tokens replace the drafted
    starts = penalties.send([len(req.origin_input_ids) for req in batch.reqs], rows)
    most = max(len(req.output_ids) for req in batch.reqs) + 2 * sequences.chain_tokens
    spans, newest = sequences.span(starts, most)[:, None], scored.positions[..., None]
    tokens = sequences.tokens[rows[:, None, None], spans.minimum(newest)]  # [requests, width, most]
    owners = torch.arange(scored.chains.numel(), device=rows.device).repeat_interleave(
        tokens.shape[2]
    )
    lengths = scored.positions - starts[:, None] + 1
    counts = (spans <= newest).flatten()
    return penalties.Outputs(owners, tokens.flatten().long(), counts, lengths.flatten())

"""Compares answers with the reference."""

import math
from typing import NamedTuple

import torch

from support.checkpoints import SHAPE, WEIGHT_STD
from support.embeds import with_soft_tokens
from support.parity import FLOAT32, Gap
from support.penalties import penalised
from support.soak.report import Fault, Gaps

SCORES, STATES = "log-probabilities", "features of hidden states"
# The head is random, so an error of e in each feature of a state is an error of this many e in
# each logit. A state may be just as far off as would move its log-probabilities to their limit.
_HEAD_GAIN = WEIGHT_STD * math.sqrt(SHAPE["hidden_size"])


def tolerances_for(scores):
    states = scores if scores == FLOAT32 else Gap(*(limit / _HEAD_GAIN for limit in scores))
    return {SCORES: scores, STATES: states}


class Verdict(NamedTuple):
    """One answer beside one checkpoint."""

    gaps: dict
    regret: float  # how far an output token lies below the best that it could be, at most

    def excess(self, tolerances):
        """At most 1 for an answer that is right."""
        shares = [gaps.largest / tolerances[name].largest for name, gaps in self.gaps.items()]
        return max(self.regret / (2 * tolerances[SCORES].largest), *shares)

    def __str__(self):
        gaps = ", ".join(f"{name} {gaps.largest:.2g}" for name, gaps in self.gaps.items())
        return f"{gaps}, choice of tokens {self.regret:.2g}"


class Judge:
    def __init__(self, references, tolerance, report):
        self.references, self.report = references, report
        self.tolerances = tolerances_for(tolerance)

    def weigh(self, answer, checkpoints):
        """The answer must come wholly from one of `checkpoints`, the keys of some references."""
        verdicts = {index: compare(self.references[index], answer) for index in checkpoints}
        best = min(verdicts.values(), key=lambda verdict: verdict.excess(self.tolerances))
        for name, gaps in best.gaps.items():
            self.report.gaps[name].add(gaps)
        if best.excess(self.tolerances) > 1:
            found = [
                f"checkpoint {index}{'' if index in checkpoints else ' (not loaded)'}: "
                f"{verdicts.get(index) or compare(reference, answer)}"
                for index, reference in self.references.items()
            ]
            detail = "; ".join([*found, f"the whole prompt: {answer.prompt}"])
            kind = "answers differ from the reference"
            self.report.fault(Fault(kind, answer.exchange, detail=detail))

    def weigh_means(self):
        for name, gaps in self.report.gaps.items():
            if not gaps.gap.mean <= self.tolerances[name].mean:
                self.report.fault(Fault("a mean gap is too large", detail=f"{name}: {gaps.gap}"))


@torch.no_grad()
def compare(reference, answer):
    turn, num_prompt, output = answer.turn, len(answer.prompt), answer.output
    reference = with_soft_tokens(reference) if turn.soft_streams else reference
    states = reference.states(answer.ids[: answer.num_read])
    logits = reference.model.lm_head(states)  # row p scores the position p + 1
    if output:
        logits[num_prompt - 1 :] = penalised(logits[num_prompt - 1 :], output, turn.penalties)
    if turn.grammar:
        for row, allowed in zip(logits[num_prompt - 1 :], turn.grammar.choices, strict=False):
            row += torch.full_like(row, -math.inf).index_fill(0, torch.tensor(allowed), 0)
    rows = logits.log_softmax(-1)
    ours, theirs = [], []
    for entries, table in ((answer.scores, rows), (answer.ranks, None)):
        if entries:
            places, columns, values = zip(*entries, strict=True)
            table = rows.topk(turn.num_top).values if table is None else table
            ours += [math.nan if value is None else value for value in values]
            theirs += table[torch.tensor(places) - 1, torch.tensor(columns)].tolist()
    gaps = {SCORES: _gaps(torch.tensor(ours), torch.tensor(theirs))}
    if answer.states is not None:
        gaps[STATES] = _gaps(answer.states, states[-len(answer.states) :])
    if not output:
        return Verdict(gaps, 0.0)
    choices = rows[num_prompt - 1 :]
    regret = (choices.amax(-1) - choices[torch.arange(len(output)), output]).max().item()
    return Verdict(gaps, 0.0 if turn.sampled and regret < math.inf else regret)


def _gaps(ours, theirs):
    gaps = (ours - theirs).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return Gaps(gaps.numel(), gaps.sum().item(), gaps.max().item()) if gaps.numel() else Gaps()

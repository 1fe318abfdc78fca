"""The parity tests can fail: each kind of fault is far outside the widest tolerance."""

import random

import pytest

from support.checkpoints import write_checkpoint
from support.parity import BFLOAT16, Gap, random_prompt
from support.reference import DroppedRow, Reference, ShiftedPositions, SwappedStreams

MARGIN = 4


@pytest.mark.parametrize("fault", [SwappedStreams, ShiftedPositions, DroppedRow])
@pytest.mark.parametrize("streams", [2, 3, 4, 8])
def test_a_fault_exceeds_the_tolerance(streams, fault, tmp_path):
    model = write_checkpoint(tmp_path, streams)
    ids = random_prompt(random.Random(0), 120)
    gap = Gap.between(fault(model).logprobs(ids), Reference(model).logprobs(ids))
    assert gap.mean > MARGIN * BFLOAT16.mean
    assert gap.largest > MARGIN * BFLOAT16.largest

"""Penalties under the overlap scheduler and graphs, where the host is a token behind."""

import pytest

from support import penalties, scenarios
from support.fleet import Setup, serving
from support.parity import BFLOAT16

pytestmark = pytest.mark.gpu

POOL = f"{scenarios.SMALL_POOL} 1024"


@serving(Setup("penalties", 4, POOL), Setup("mixed-penalties", 2, f"{POOL} --enable-mixed-chunk"))
@pytest.mark.parametrize("check", penalties.ALL)
def test_the_tokens_are_the_references(served, check):
    check(*served, BFLOAT16)

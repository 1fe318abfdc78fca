"""A short soak in bfloat16, through graphs, pages, cascade attention and mixed chunks."""

import pytest

from support import soak
from support.fleet import Setup, serving

pytestmark = pytest.mark.gpu

MIXING = "--attention-backend flashinfer --enable-mixed-chunk"


@serving(Setup("soak", 4, soak.FLAGS["cuda"], env=soak.ENV))
def test_short_soak(served):
    server, _ = served
    soak.short_soak(server, num_requests=400, seed=1)
    assert "cascade attention is reading shared prefixes once" in server.log


@serving(Setup("soak-flashinfer", 3, f"{soak.FLAGS['cuda']} {MIXING}", env=soak.ENV))
def test_short_soak_with_mixed_chunks(served):
    server, _ = served
    soak.short_soak(server, num_requests=400, seed=1)


LORA = f"{MIXING} {soak.ROOM} --max-loras-per-batch 3"


@serving(Setup("soak-lora", 4, f"{soak.FLAGS['cuda']} {LORA}", env=soak.ENV))
def test_short_soak_with_adapters(served):
    server, _ = served
    soak.short_soak(server, num_requests=400, seed=1)

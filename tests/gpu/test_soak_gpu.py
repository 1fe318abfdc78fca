"""A short soak in bfloat16, through graphs, pages and cascade attention."""

import pytest

from support import soak
from support.fleet import Setup, serving

pytestmark = pytest.mark.gpu


@serving(Setup("soak", 4, soak.FLAGS["cuda"], env=soak.ENV))
def test_short_soak(served):
    server, _ = served
    soak.short_soak(server, num_requests=400, seed=1)
    assert "cascade attention is reading shared prefixes once" in server.log

"""With the stack applied, a plain Qwen3 and a Llama are served as by the release itself."""

from dataclasses import dataclass

import pytest

from support.fleet import serving
from support.stock import PLAIN_MODELS, Pair

pytestmark = pytest.mark.gpu

# The memory fraction, the chunk and the page are left to sglang: our hooks lie on their way.
FEW_GRAPHS = (
    "--max-running-requests 16 --cuda-graph-bs-decode 1 2 "
    "--cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 32 128"
)


@dataclass(eq=False)
class PairSetup:
    name: str
    num_ranks = 2  # a server of each kind

    def start(self, folder):
        return Pair(self.name, folder, FEW_GRAPHS, "cuda")

    def reference(self, pair):
        return None


@serving(*map(PairSetup, PLAIN_MODELS))
@pytest.mark.parametrize(
    "check", [Pair.assert_same_settings, Pair.assert_same_pool, Pair.assert_same_bits]
)
def test_a_plain_model_is_untouched(served, check):
    pair, _ = served
    check(pair)

"""With the stack applied, a plain Qwen3 and a Llama are served as with only the import patch."""

import pytest

from support.stock import PLAIN_MODELS, Pair


@pytest.fixture(scope="module", params=PLAIN_MODELS)
def pair(request, tmp_path_factory):
    flags = "--dtype float32 --attention-backend torch_native"
    pair = Pair(request.param, tmp_path_factory.mktemp(request.param), flags, "cpu")
    try:
        yield pair.wait()
    finally:
        pair.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [Pair.assert_same_settings, Pair.assert_same_pool, Pair.assert_same_bits]
)
def test_a_plain_model_is_untouched(pair, check):
    check(pair)

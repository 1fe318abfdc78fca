"""A release cannot bring a route or a request field that no one has judged."""

import inspect
from pathlib import Path

from surface import flags, surface
from surface.lists import names, unsettled

TESTS = Path(__file__).parents[1]


def paths(routes):
    for route in routes:
        included = getattr(route, "original_router", None)
        yield from paths(included.routes) if included else [route.path]


def test_every_route_is_settled():
    from sglang.srt.entrypoints.http_server import app

    found = list(paths(app.routes))
    assert {"/generate", "/v1/loads"} < set(found)
    settled = [*surface.REFUSED_ROUTES, *names(surface.TESTED_ROUTES, surface.OTHER_ROUTES)]
    assert unsettled(found, settled) == [], "judge these in tests/surface/surface.py"


def test_every_request_field_is_settled():
    from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    classes = (GenerateReqInput, EmbeddingReqInput, SamplingParams)
    found = [name for kind in classes for name in inspect.signature(kind).parameters]
    assert {"input_embeds", "dimensions", "top_k"} < set(found)
    settled = [name for fields in surface.REFUSED_FIELDS.values() for name in fields]
    settled += names(surface.TESTED_FIELDS, surface.OTHER_FIELDS)
    assert unsettled(found, settled) == [], "judge these in tests/surface/surface.py"


def test_every_named_test_exists():
    for test in (*flags.TESTED, *surface.TESTED_ROUTES, *surface.TESTED_FIELDS):
        file, name = test.split("::")
        assert f"def {name}(" in (TESTS / file).read_text(), test

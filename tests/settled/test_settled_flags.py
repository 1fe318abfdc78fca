"""A release cannot bring a flag that no one has judged, and each judgement holds in the code."""

import inspect

import pytest

from settled import flags
from settled.lists import names, unsettled
from support.checkpoints import write_checkpoint
from support.launching import H100_MB, parser, resolve


def values(text, context=""):
    """Each field with the rest of a command that is refused for it."""
    pairs = (entry.partition("=") for entry in text.split())
    return {field: f"{value} {context}" for field, _, value in pairs}


INDIRECT = values(flags.REFUSED_INDIRECTLY)
REFUSED = values(flags.REFUSED) | INDIRECT
REFUSED |= values(flags.REFUSED_WITH_DISAGGREGATION, "--disaggregation-mode decode")
SETTLED = [*REFUSED, *names(flags.TESTED, flags.INDEPENDENT, flags.INERT)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


def server_fields():
    from sglang.srt.server_args import ServerArgs

    return [name for name in inspect.signature(ServerArgs).parameters if name[0] != "_"]


def test_every_flag_is_settled():
    assert len(server_fields()) > 400
    assert unsettled(server_fields(), SETTLED) == [], "judge these in tests/settled/flags.py"


def test_a_new_flag_is_noticed():
    new = ["enable_kv_compression", "cuda_graph_fusion", "hicache_codec", "disaggregation_codec"]
    assert unsettled(new, SETTLED) == new


def test_what_is_listed_as_refused_is_refused_by_name(model):
    from sglang.srt.scale_seq.errors import Refused

    faults = {}
    for field in sorted(set(REFUSED) & set(server_fields())):
        flag = next(a.option_strings[0] for a in parser()._actions if a.dest == field)
        try:
            resolve(model, f"--attention-backend fa3 {flag} {REFUSED[field]}", gpu_mb=H100_MB)
            faults[flag] = "accepted"
        except ValueError as error:
            line = str(error)
            named = flag in line.split() and "; " in line and "\n" not in line
            if not (field in INDIRECT or (isinstance(error, Refused) and named)):
                faults[flag] = repr(error)
    assert faults == {}


def test_what_the_code_refuses_is_listed():
    from sglang.srt.scale_seq.launch import refusals

    assert {*names(refusals._OFF), *refusals._ALLOWED} - set(REFUSED) == set()

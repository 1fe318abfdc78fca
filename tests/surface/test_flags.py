"""A release cannot bring a flag that no one has judged, and each judgement holds in the code."""

import inspect
import re
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint
from support.launching import H100_MB, parser, resolve
from surface import flags
from surface.lists import names


def values(text, context=""):
    """Each field with the rest of a command that is refused for it."""
    pairs = (entry.partition("=") for entry in text.split())
    return {field: f"{value} {context}" for field, _, value in pairs}


INDIRECT = values(flags.REFUSED_INDIRECTLY)
REFUSED = values(flags.REFUSED) | INDIRECT
REFUSED |= values(flags.REFUSED_WITH_DISAGGREGATION, "--disaggregation-mode decode")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), 4)


def server_fields():
    from sglang.srt.server_args import ServerArgs

    return [name for name in inspect.signature(ServerArgs).parameters if name[0] != "_"]


def test_every_flag_is_classed():
    from sglang.srt.scale_seq.launch.refusals import classed_fields

    assert len(server_fields()) > 400
    assert set(server_fields()) - classed_fields() == set(), "class these in rules/flags/"


@pytest.fixture
def forget(monkeypatch):
    """Make a real flag one that nobody has classed, as a fork's own would be."""
    from sglang.srt.scale_seq.launch import refusals

    known = refusals.classed_fields() - {"swa_full_tokens_ratio", "encoder_urls", "log_requests"}
    monkeypatch.setattr(refusals, "classed_fields", lambda: known)


def test_an_unclassed_flag_stops_the_start_only_when_it_is_set(model, forget):
    assert resolve(model).device == "cpu"
    with pytest.raises(SystemExit) as caught:
        resolve(model, "--swa-full-tokens-ratio 0.5 --log-requests")
    way_out = "SGLANG_SCALE_SEQ_ALLOW_FLAGS=--log-requests,--swa-full-tokens-ratio."
    assert str(caught.value).endswith(way_out)


@pytest.mark.parametrize("spelling", ["--log-requests", "other, log_requests", "log-requests x"])
def test_a_variable_lets_a_forks_flags_through(model, forget, spelling):
    env = {"SGLANG_SCALE_SEQ_ALLOW_FLAGS": f"{spelling},enable_mfu_metrics"}
    assert resolve(model, "--log-requests", env=env).log_requests
    with pytest.raises(SystemExit, match="checked --swa-full-tokens-ratio against"):
        resolve(model, "--log-requests --swa-full-tokens-ratio 0.5", env=env)
    with pytest.raises(SystemExit, match="--enable-mfu-metrics would count"):
        resolve(model, "--enable-mfu-metrics", env=env)


def test_no_pattern_classes_a_flag():
    from sglang.srt.scale_seq.launch.refusals import classed_fields, of_unclassed

    assert all(map(str.isidentifier, classed_fields()))
    assert "--enable-kv-swap" in next(of_unclassed(["enable_kv_swap"]))


def test_what_is_listed_as_refused_is_refused_or_adjusted_by_name(model, caplog):
    from sglang.srt.scale_seq.errors import Refused
    from sglang.srt.scale_seq.rules.flags import adjusted

    only_speed = {*adjusted.OFF.split(), *adjusted.ALLOWED, *flags.NEAREST.split()}
    faults = {}
    for field in sorted(set(REFUSED) & set(server_fields())):
        flag = next(a.option_strings[0] for a in parser()._actions if a.dest == field)
        try:
            caplog.clear()
            resolve(model, f"--attention-backend fa3 {flag} {REFUSED[field]}", gpu_mb=H100_MB)
            said = "Hidden Decoding: " + ("--" if field in INDIRECT else f"{flag} ")
            if field not in only_speed or said not in caplog.text:
                faults[flag] = "accepted"
        except ValueError as error:
            line = str(error)
            named = flag in line.split() and "; " in line and field not in only_speed
            if not (field in INDIRECT or (isinstance(error, Refused) and named)):
                faults[flag] = repr(error)
    assert faults == {}


def test_each_refused_or_tested_flag_has_its_evidence_here():
    from sglang.srt.scale_seq.rules.flags import accepted, adjusted, refused

    assert {*names(refused.OFF), *refused.ALLOWED} - set(REFUSED) == set()
    assert {*adjusted.OFF.split(), *adjusted.ALLOWED} - set(REFUSED) == set()
    assert set(accepted.TESTED.split()) == set(names(flags.TESTED))


def test_a_flag_that_is_classed_as_tested_is_set_by_its_test():
    """In the test's file, its folder's fixtures, or a helper that the file imports."""
    tests, unset = Path(__file__).parents[1], []
    for test, fields in flags.TESTED.items():
        file = tests / test.split("::")[0]
        text = "".join(each.read_text() for each in (file, *file.parent.glob("conftest.py")))
        imported = set(re.findall(r"\w+", " ".join(re.findall(r"from support.*", text))))
        text += "".join(h.read_text() for h in tests.glob("support/*.py") if h.stem in imported)
        for field in fields.split():
            spellings = [s for a in parser()._actions if a.dest == field for s in a.option_strings]
            if spellings and not re.search(rf"({'|'.join(spellings)})(?![\w-])", text):
                unset.append(field)
    assert not unset, " ".join(unset)

"""Every two features that the table allows together are soaked together."""

import itertools

import pytest

from scale_seq.models.rules import features
from support.soak import pairs
from support.soak.plans import plan_for
from support.soak.rounds import run_round

SETS = pairs.covering_sets(pairs.soaked("cpu"))
# Between them they have each feature that needs one rank and no GPU.
ON_EVERY_RELEASE = {
    "recipes": [
        *(features.SPECULATION, features.LORA, features.MEMORY_SAVER, features.HOST_CACHE),
        *(features.STORED_PAGES, features.MIXED_CHUNKS, features.STREAMING_SESSIONS),
    ],
    "replicas": [features.QUANTISED, features.WINDOW, features.HIDDEN_STATES, features.REPLICAS],
}


def titles(chosen):
    return ", ".join(each.title for each in chosen)


def soak(chosen, number, folder, num_requests, flags=()):
    plan = plan_for(chosen, 0, number, "cpu", 2, flags)
    plan.num_requests = num_requests
    report = run_round(plan, folder)
    assert not report.faults, "\n".join([str(plan), *report.describe_faults()])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_set_is_small_and_has_every_allowed_pair(device):
    candidates = pairs.soaked(device)
    sets = pairs.covering_sets(candidates)
    assert len(sets) <= 15 and all(pairs.fit_together(set(each)) for each in sets)
    met = {frozenset(pair) for each in sets for pair in itertools.combinations(each, 2)}
    assert met == set(map(frozenset, pairs.allowed_pairs(candidates)))
    assert frozenset((features.SPECULATION, features.LORA)) in met


def test_a_new_row_joins_by_itself(monkeypatch):
    row = features.Feature("new", "--new", bool, "--new", excludes={"no": (features.LORA,)})
    monkeypatch.setattr(features, "FEATURES", (*features.FEATURES, row))
    having = [each for each in pairs.covering_sets(pairs.soaked("cpu")) if row in each]
    assert {*itertools.chain(*having)} == set(pairs.soaked("cpu")) - {features.LORA}
    assert "--new" in plan_for(having[0], 0, 1, "cpu").flags.split()


@pytest.mark.short
@pytest.mark.parametrize("name", ON_EVERY_RELEASE)
def test_each_feature_acts(tmp_path, name):
    soak(ON_EVERY_RELEASE[name], 1, tmp_path, 150, ["--page-size", "1"])


@pytest.mark.slow
@pytest.mark.parametrize("chosen", SETS, ids=titles)
def test_a_server_of_the_set(tmp_path, chosen):
    soak(chosen, SETS.index(chosen) + 1, tmp_path, 150, ["--page-size", "1"])

"""A few servers among which every two features that the table allows together occur together."""

import itertools

from scale_seq.models.rules import features

SPLITS = (features.TENSOR_PARALLEL, features.PIPELINE, features.REPLICAS)


def soaked(device, num_cards=1):
    """The host cache has a stand-in on the CPU. Replicas can share a card, and ranks cannot."""
    chosen = [each for each in features.FEATURES if each.example is not None]
    if device == "cpu":
        return [each for each in chosen if not each.needs_gpu or each is features.HOST_CACHE]
    return [each for each in chosen if num_cards >= 4 or each not in SPLITS[:2]]


def with_needs(chosen):
    return {*chosen, *(each.needs for each in chosen if each.needs)}


def fit_together(chosen):
    excluded = {other for each in chosen for others in each.excludes.values() for other in others}
    return not excluded & chosen and not chosen >= set(SPLITS)  # eight ranks are too many


def allowed_pairs(candidates):
    pairs = itertools.combinations(candidates, 2)
    return [set(pair) for pair in pairs if fit_together(with_needs(pair))]


def covering_sets(candidates):
    """Greedily: a pair that is still missing, and then each feature that adds another.

    4-bit KV has a loose tolerance, so all pairs without it also occur in a set without it.
    """
    missing, sets = sorted(allowed_pairs(candidates), key=lambda pair: features.INT4_KV in pair), []
    while missing:
        chosen = with_needs(missing[0])
        while fitting := [
            (sum(pair <= larger for pair in missing), -place, larger)
            for place, each in enumerate(candidates)
            if each not in {*chosen, features.INT4_KV}
            and fit_together(larger := with_needs({*chosen, each}))
        ]:
            count, _, larger = max(fitting, key=lambda entry: entry[:2])
            if count == sum(pair <= chosen for pair in missing):
                break
            chosen = larger
        sets.append([each for each in candidates if each in chosen])
        missing = [pair for pair in missing if not pair <= chosen]
    return sets

"""A request is answered from one whole set of weights, and each reply to an update is true."""

import pytest

from support.checkpoints import make_config, make_tensors, table_name, write_checkpoint, write_files
from support.colocated import Colocated, buckets
from support.parity import FLOAT32
from support.server import ADMIN, Server
from support.trainer import assert_accepted, assert_rejected
from weights import failing_copy

STREAMS, NORM, FIRST = 3, "model.norm.weight", table_name(0)
EXTRA_TABLES = [table_name(stream) for stream in range(1, STREAMS)]
ROUTES = ["from_tensors", "from_bucket", "from_group"]


def start(folder, env):
    with Server(write_checkpoint(folder / "model", STREAMS), folder, env=ADMIN | env) as server:
        yield Colocated(server, folder, FLOAT32)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    yield from start(
        tmp_path_factory.mktemp("whole"), {"SGLANG_TEST_PRELUDE": failing_copy.__file__}
    )


@pytest.fixture
def frozen(tmp_path):
    yield from start(tmp_path, {"SGLANG_SCALE_SEQ_EXTRA_TABLES": "frozen"})


def without(tensors, names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.mark.short
@pytest.mark.parametrize("also_left_out", [[], [NORM]])
def test_a_new_first_table_waits_for_the_others(trainer, also_left_out):
    old, new = trainer.start_from(1), trainer.tensors(2)
    for bucket in buckets(without(new, EXTRA_TABLES + also_left_out)):
        assert_accepted(trainer.from_tensors(bucket))
    for waiting in (EXTRA_TABLES, EXTRA_TABLES[1:]):
        trainer.assert_refuses(f"send {', '.join(waiting)}.")
        assert_accepted(trainer.from_tensors({waiting[0]: new[waiting[0]]}))
    trainer.assert_serves(old | without(new, also_left_out), instead_of=old)


def test_the_other_tables_may_come_first_but_count_once(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    assert_accepted(trainer.from_tensors({name: new[name] for name in EXTRA_TABLES}))
    assert_accepted(trainer.from_tensors(without(new, EXTRA_TABLES)))
    trainer.assert_serves(new, instead_of=old)
    assert_accepted(trainer.from_tensors(without(old, EXTRA_TABLES)))
    trainer.assert_refuses(EXTRA_TABLES[0])


def test_merged_layers_alone_are_served(trainer):
    """Also from a trainer that sends its unchanged first table along."""
    old = trainer.start_from(1)
    for seed, along in ((2, {}), (3, {FIRST: old[FIRST]})):
        layers = {name: each for name, each in trainer.tensors(seed).items() if "_proj" in name}
        assert_accepted(trainer.from_tensors(layers | along))
        trainer.assert_serves(old | layers, instead_of=old)


def test_frozen_tables_need_not_be_sent(frozen):
    old, body = frozen.tensors(0), without(frozen.tensors(2), EXTRA_TABLES)
    assert_accepted(frozen.from_tensors(body))
    frozen.assert_serves(old | body, instead_of=old)


@pytest.mark.parametrize("route", ["from_disk", *ROUTES])
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_tensor_that_is_not_finite_is_refused(trainer, route, value):
    old, new = trainer.start_from(1), trainer.tensors(2)
    new[NORM][-1] = float(value)
    assert_rejected(getattr(trainer, route)(new), NORM)
    trainer.assert_serves(old)


def test_a_copy_that_fails_leaves_the_weights_not_whole(trainer):
    trainer.start_from(1)
    new = trainer.tensors(2)
    response = trainer.from_tensors(new | {NORM: new[NORM] * 0 + failing_copy.MARK})
    assert (response.status_code, "not whole" in response.text) == (400, True), response.text
    trainer.assert_refuses("an update that failed midway")
    assert_accepted(trainer.from_tensors(new))
    trainer.assert_answers(new)


def test_a_checkpoint_that_is_not_finite_stops_the_start(tmp_path):
    tensors = make_tensors(config := make_config(2))
    tensors[table_name(1)][7, 7] = float("nan")
    with pytest.raises(RuntimeError, match=table_name(1)):
        Server(write_files(tmp_path / "model", config, tensors), tmp_path).__enter__()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("refused_first", [False, True])
def test_half_an_update_answers_nothing(trainer, route, refused_first):
    old, new = trainer.start_from(1), trainer.tensors(2)
    late = {name: tensor for name, tensor in new.items() if "layers.1." in name}
    parts = [without(new, late), late | {min(late): late[min(late)][:1]}]
    with trainer.session() as session:
        replies = [getattr(trainer, route)(part) for part in parts[:: -1 if refused_first else 1]]
    assert [reply.ok for reply in replies] == [not refused_first, refused_first]
    assert "still serving" not in replies[1].text and "503" in replies[1].text
    if session.is_open:
        assert (session.end.status_code, "not whole" in session.end.text) == (400, True)
    trainer.assert_refuses(min(late))
    assert_accepted(getattr(trainer, route)(late))
    trainer.assert_serves(new, instead_of=old)


def test_a_refused_bucket_may_be_sent_again(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    with trainer.session() as session:
        assert_accepted(trainer.from_tensors(without(new, [NORM])))
        assert not trainer.from_tensors({NORM: new[NORM] / 0}).ok
        assert_accepted(trainer.from_tensors({NORM: new[NORM]}))
    assert session.end is None or session.end.ok
    trainer.assert_serves(new, instead_of=old)


def test_no_answer_between_two_buckets(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    early = {name: tensor for name, tensor in new.items() if "layers.0." in name}
    with trainer.session() as session:
        if not session.is_open:
            pytest.skip("this release has no begin_weight_update")
        assert_accepted(trainer.from_tensors(early))
        trainer.assert_refuses("end_weight_update")
        assert_accepted(trainer.from_tensors(without(new, early)))
    trainer.assert_serves(new, instead_of=old)

"""A weight update reaches every table, or is rejected and leaves the old weights serving."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.checkpoints import table_name, write_checkpoint
from support.in_flight import Running, slowed
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import ADMIN, Server
from support.sessions import close_session, open_session, turn
from support.trainer import PROMPT, Trainer, assert_accepted, assert_rejected

STREAMS = 3
ROUTES = ["from_disk", "from_tensors", "from_bucket", "from_group", "from_group_bucket"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HEAD, NORM = "lm_head.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """The model is tied. Untied ones are updated in test_parallel.py and on the GPU."""
    folder = tmp_path_factory.mktemp("updates")
    config = {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 10.0, **YARN}}
    model = write_checkpoint(folder / "model", STREAMS, **config)
    with Server(model, folder, "--enable-streaming-session", env=ADMIN) as server:
        yield Trainer(server, folder, FLOAT32)


@pytest.mark.parametrize("route", ROUTES)
def test_update_changes_all_weights_and_drops_the_cache(trainer, route):
    trainer.check_update(route)


@pytest.mark.parametrize("route", ROUTES)
def test_misshapen_table_is_rejected(trainer, route):
    trainer.check_misshapen_table(route)


OPTIONS = {
    "from_disk": [
        {},
        {"abort_all_requests": True},
        {"flush_cache": False},
        {"is_async": True, "keep_pause": True, "recapture_cuda_graph": True, "token_step": 3},
    ],
    "from_tensors": [{}, {"abort_all_requests": True, "torch_empty_cache": True}],
    "from_group": [{}, {"abort_all_requests": True}],
}


@pytest.mark.parametrize(
    ("route", "options"), [(route, one) for route in OPTIONS for one in OPTIONS[route]], ids=str
)
def test_an_update_comes_between_requests(trainer, route, options):
    old, new, server = trainer.start_from(1), trainer.tensors(2), trainer.server
    version = f"step-{trainer.num_saved}"
    with slowed(server):
        running = Running(server, PROMPT[:9], 10)
        assert_accepted(getattr(trainer, route)(new, weight_version=version, **options))
    completion = running.result()
    assert len(completion.output) == 10 or "abort_all_requests" in options
    assert completion.meta["weight_version"] != version
    assert_matches(Reference(trainer.save(old)), [completion], FLOAT32)
    later = server.generate(PROMPT[30:50], 3)  # it shares no KV with the earlier ones
    assert later.meta["weight_version"] == version
    assert_matches(Reference(trainer.save(new)), [later], FLOAT32)
    cached = server.generate(PROMPT, 1, score_from=-1).meta["cached_tokens"]
    assert (cached > 0) == ("flush_cache" in options)


def test_an_update_waits_for_a_request_whose_client_has_left(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    with slowed(trainer.server):
        Running(trainer.server, PROMPT, 25).response.close()
        assert_accepted(trainer.from_disk(new))
    assert trainer.assert_serves(new, instead_of=old) == 0


@pytest.mark.parametrize("route", ["from_disk", "from_tensors", "from_group"])
def test_paused_requests_keep_their_weights(trainer, route):
    old, server = trainer.start_from(1), trainer.server
    with slowed(server):
        running = Running(server, PROMPT[:9], 40)
        server.post("/pause_generation", {"mode": "in_place"})
    try:
        response = getattr(trainer, route)(trainer.tensors(2))
    finally:
        server.post("/continue_generation", {})
    assert (response.status_code, "pause with mode retract" in response.text) == (400, True)
    assert_matches(Reference(trainer.save(old)), [running.result()], FLOAT32)
    assert trainer.assert_serves(old) > 0


def test_updates_of_a_paused_server_get_a_reply_each(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    paths = [trainer.save(new), trainer.folder] * 2
    trainer.server.post("/pause_generation", {"mode": "abort"})
    with ThreadPoolExecutor(len(paths)) as pool:
        responses = list(pool.map(trainer.from_path, paths))
    trainer.server.post("/continue_generation", {})
    assert [response.status_code for response in responses] == [200, 400] * 2
    assert trainer.assert_serves(new, instead_of=old) == 0


def test_a_streaming_session_goes_on_without_the_old_kv(trainer):
    server, new = trainer.server, trainer.tensors(2)
    trainer.start_from(1)
    session = open_session(server, streaming=True)
    first = turn(server, [], PROMPT, id=session)
    assert_accepted(trainer.from_disk(new))
    second = turn(server, first.ids, PROMPT[:4], id=session)
    close_session(server, session)
    assert_matches(Reference(trainer.save(new)), [second], FLOAT32)
    server.assert_idle()


UNREADABLE = {
    "none": [],
    "text": [b"no pickle"],
    "cut": [pickle.dumps([(NORM, None)])[:-3]],
    "class": [pickle.dumps(Path())],  # whole, but of a class that the server does not load
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_unreadable_payload_is_rejected(trainer, kind):
    old = trainer.start_from(1)
    response = trainer.from_pickles(UNREADABLE[kind])
    assert (response.status_code, "serialized_named_tensors" in response.text) == (400, True)
    trainer.assert_serves(old)


@pytest.mark.parametrize("payload", [5, [1], {"flattened_tensor": None}], ids=str)
def test_payload_without_named_tensors_is_rejected(trainer, payload):
    old = trainer.start_from(1)
    assert_rejected(trainer.from_payloads([payload]), "cannot be read")
    trainer.assert_serves(old)


@pytest.mark.parametrize("route", ["from_disk", "from_tensors", "from_group"])
def test_cache_is_kept_on_request(trainer, route):
    trainer.start_from(1)
    assert_accepted(getattr(trainer, route)(trainer.tensors(2), flush_cache=False))
    completion = trainer.server.generate(PROMPT, 1, score_from=-1)
    assert completion.meta["cached_tokens"] == len(PROMPT) - 1


@pytest.mark.parametrize("stream", range(1, STREAMS))
def test_one_extra_table_alone(trainer, stream):
    old, name = trainer.start_from(1), table_name(stream)
    table = {name: trainer.tensors(2)[name]}
    assert_accepted(trainer.from_tensors(table))
    trainer.assert_serves(old | table, instead_of=old)


def test_state_dict_in_buckets(trainer):
    """As a trainer sends it: float32, the tied head included, and one flush at the end."""
    old, new = trainer.start_from(1), trainer.tensors(2)
    items = [(name, tensor.float()) for name, tensor in new.items()]
    items.append((HEAD, new[table_name(0)].float()))
    for bucket in range(4):
        assert_accepted(trainer.from_bucket(dict(items[bucket::4]), flush_cache=bucket == 3))
    assert trainer.assert_serves(new, instead_of=old) == 0


def test_bad_checkpoints_are_rejected(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    path = trainer.server.get("/model_info").json()["model_path"]
    incomplete = {name: tensor for name, tensor in new.items() if name != trainer.last_table}
    cut_off = trainer.save(new) / "model.safetensors"
    cut_off.write_bytes(cut_off.read_bytes()[:-100])
    other_rope = trainer.save(new, rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    for response, cause in [
        (trainer.from_disk(incomplete), f"lacks {trainer.last_table}"),
        (trainer.from_disk(new | {table_name(STREAMS): new[table_name(0)] + 1}), "has no place"),
        (trainer.from_path(cut_off.parent), "is cut off"),
        (trainer.from_path(trainer.folder), "Cannot find any model weights"),
        (trainer.from_path(other_rope), "rope_parameters is"),
        (trainer.from_path(trainer.save(new, rms_norm_eps=0.1)), "rms_norm_eps is 0.1"),
        *(
            (trainer.from_disk(new, load_format=name), f"load_format {name} is not supported")
            for name in ("dummy", "pt", "sharded_state", "no-such-format")
        ),
    ]:
        assert_rejected(response, cause)
    assert trainer.server.get("/model_info").json()["model_path"] == path
    assert trainer.assert_serves(old) > 0


def test_checkpoint_may_spell_rope_the_old_way_or_have_no_config(trainer):
    trainer.start_from(1)
    spelling = {"rope_parameters": None, "rope_theta": 10.0, "rope_scaling": YARN}
    assert_accepted(trainer.from_path(trainer.save(trainer.tensors(2), **spelling)))
    bare = trainer.save(trainer.tensors(3))
    (bare / "config.json").unlink()
    assert_accepted(trainer.from_path(bare, load_format="safetensors"))
    trainer.assert_serves(trainer.tensors(3))


def test_bad_tensors_are_rejected(trainer):
    old, new = trainer.start_from(1), trainer.tensors(2)
    for response, cause in [
        (trainer.from_tensors(new | {table_name(STREAMS): new[table_name(0)]}), "has no place"),
        (trainer.from_tensors(new | {NORM: new[NORM].to(torch.int8)}), "is torch.int8"),
        (trainer.from_tensors(new | {HEAD: new[table_name(1)]}), "config.json ties them"),
        (trainer.from_tensors(new | {NORM: None}), "cannot be read"),
        (trainer.from_tensors(new, load_format="flattened_bucket"), "cannot be read"),
        *(
            (trainer.from_tensors(new, load_format=name), f"load_format {name} is not supported")
            for name in ("direct", "my_package.my_loader")
        ),
    ]:
        assert_rejected(response, cause)
    assert trainer.assert_serves(old) > 0


def test_bad_announcements_of_a_broadcast_are_rejected(trainer):
    old = trainer.start_from(1)
    assert_accepted(trainer.from_group({NORM: old[NORM]}))
    trainer.assert_serves(old)
    body = {"names": [NORM], "dtypes": ["bfloat16"], "shapes": [[128]]}
    body["group_name"] = trainer.group_name
    for change, cause in [
        ({"group_name": "no-such-group"}, "no-such-group"),
        ({"dtypes": ["no_such_dtype"]}, "no_such_dtype"),
        ({"shapes": []}, "length"),
    ]:
        with trainer.session():
            response = trainer.server.post("/update_weights_from_distributed", body | change)
        assert response.status_code == 400
        assert cause in response.json()["message"]
    trainer.assert_serves(old)


def test_checkpoint_engine_needs_a_gpu(trainer):
    response = trainer.server.post("/update_weights_from_ipc", {"zmq_handles": {}})
    assert response.status_code == 400 and "checkpoint engine" in response.json()["message"]
    trainer.server.generate(PROMPT, 1)

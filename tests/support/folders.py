"""One checkpoint saved in many ways, each put to both `doctor` and the server's loader."""

import json
import shlex
from unittest import mock

import pytest
import torch

from scale_seq.models.capacity import Flags, Host
from scale_seq.models.diagnosis import Diagnosis
from scale_seq.models.model_checks import check_model
from support.checkpoints import make_config, make_tensors, write_files
from support.loading import load
from support.reference import Reference

STREAMS = 3
CONFIG = make_config(STREAMS)
# Exact in float16 as well as in bfloat16.
TENSORS = {name: tensor.half().bfloat16() for name, tensor in make_tensors(CONFIG).items()}
HEAD = "lm_head.weight"
ABSENT = mock.sentinel.ABSENT  # its repr, which is in test ids, is the same in every worker

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def changed(entries, changes):
    return {name: value for name, value in (entries | changes).items() if value is not ABSENT}


def save(folder, config=None, tensors=None, shards=1):
    """The usual checkpoint, with these entries changed."""
    return write_files(
        folder, changed(CONFIG, config or {}), changed(TENSORS, tensors or {}), shards
    )


def overriding(**entries):
    return f"--json-model-override-args {shlex.quote(json.dumps(entries))}"


def doctor(folder):
    """What `doctor` finds of the model. It gives a launch command only if the server will start."""
    diagnosis = Diagnosis()
    with diagnosis.checking("model"):
        check_model(diagnosis, str(folder), Flags(), Host())
    return diagnosis


def assert_loads_as(folder, expected_folder, flags="", tensors=TENSORS):
    """Every weight is right, and the rows turn as in the reference for `expected_folder`."""
    assert doctor(folder).launch_command, doctor(folder)
    model, config = load(folder, flags)
    assert (config.rows_per_token, config.dtype) == (STREAMS, torch.float32)
    for name, tensor in tensors.items():
        found = model.get_weights_by_name(name, truncate_size=len(tensor), tp_size=1)
        assert torch.equal(torch.tensor(found), tensor.float()), name
    tokens = torch.tensor([0, 1, 700, 2047])
    rows = (tokens[:, None] * STREAMS + torch.arange(STREAMS)).view(1, -1)
    cos, sin = Reference(expected_folder).model.model.rotary_emb(torch.zeros(1), rows)
    expected = torch.stack([cos[0], sin[0]], dim=-1)[:, : CONFIG["head_dim"] // 2]
    torch.testing.assert_close(model.model.rotations(tokens), expected)


def assert_stops(folder, *words, flags=""):
    """Both name the cause, in the same words. `doctor` does not see a flag."""
    with pytest.raises((ValueError, RuntimeError)) as stop:
        load(folder, flags)
    found = doctor(folder)
    assert found.failed != bool(flags) and bool(found.launch_command) == bool(flags)
    for word in words:
        assert word in str(stop.value)
        assert flags or word in str(found)
    assert torch.get_default_dtype() == torch.float32

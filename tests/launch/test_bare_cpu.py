"""`--device cpu` alone, without the variables that `make serve` sets."""

import re

import pytest
import torch

from support.checkpoints import write_checkpoint, write_tokenizer
from support.parity import FLOAT32, assert_matches
from support.reference import Reference
from support.server import Server

pytestmark = pytest.mark.slow


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a host without a GPU gets the defaults")
def test_pages_and_a_grammar_do_not_end_the_server(tmp_path):
    write_tokenizer(model := write_checkpoint(tmp_path / "model", 2))
    unset = {"SGLANG_USE_CPU_ENGINE": "", "TRITON_INTERPRET": ""}
    with Server(model, tmp_path, "--dtype float32 --page-size 4", env=unset, quick=False) as server:
        assert_matches(Reference(model), [server.generate([1, 2, 3], 6)], FLOAT32)
        body = {"input_ids": [1, 2], "sampling_params": {"regex": "[a-c]{3}", "temperature": 0}}
        assert re.fullmatch("[a-c]{3}", server.post("/generate", body).json()["text"])

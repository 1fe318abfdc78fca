"""The embedding tables take no GPU memory, unless host memory cannot be pinned."""

import gc

import pytest
import torch

pytestmark = pytest.mark.gpu


def allocate(shape):
    """The tables, and the bytes of GPU memory that they took."""
    from sglang.srt.scale_seq.model.embedding import allocate_tables

    gc.collect()  # or earlier tests' tensors may be freed meanwhile
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        tables = allocate_tables(shape)
    return tables, torch.cuda.memory_allocated() - before


def test_tables_are_on_the_host_by_default():
    tables, gpu_bytes = allocate((3, 1000, 64))
    assert gpu_bytes == 0
    assert tables.fill_(2).sum() == 2 * tables.numel()


def test_the_switch_puts_them_on_the_gpu(monkeypatch):
    monkeypatch.setenv("SGLANG_SCALE_SEQ_TABLES", "device")
    tables, gpu_bytes = allocate((3, 1000, 64))
    assert gpu_bytes >= tables.nbytes


def test_a_refusal_to_pin_falls_back_and_says_so(monkeypatch, caplog):
    from cuda.bindings import driver

    refusal = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0)
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda *_: refusal)
    tables, gpu_bytes = allocate((3, 1000, 64))
    assert gpu_bytes >= tables.nbytes
    assert "cannot pin host memory" in caplog.text

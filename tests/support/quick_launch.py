"""`sglang.launch_server` with forked workers.

Importing sglang is nearly all of a tiny server's start, and a spawned worker does it again.
The tests of `make serve` and of an installed package, and some GPU tests, start it the usual way.
"""

import ctypes
import gc
import importlib
import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

_CUDA_NOT_INITIALIZED = 3


def import_sglang():
    gc.disable()  # imports leave no garbage, only more and more objects to scan
    if _has_card():
        _answer_for_the_card()
    for module in ("entrypoints.http_server", "models.qwen3", "models.llama"):
        importlib.import_module(f"sglang.srt.{module}")
    gc.freeze()
    gc.enable()


def serve():
    choose = multiprocessing.set_start_method  # sglang calls it just before it starts its workers
    multiprocessing.set_start_method = lambda *_, **__: choose(
        "fork" if can_fork() else "spawn", force=True
    )
    choose("fork", force=True)
    if prelude := os.environ.get("SGLANG_TEST_PRELUDE"):  # a file; the forked workers inherit it
        runpy.run_path(prelude, run_name="__main__")
    runpy.run_module("sglang.launch_server", run_name="__main__")


def can_fork():
    """CUDA does not survive a fork, once anything has started its driver."""
    if not _has_card():
        return True
    context = ctypes.byref(ctypes.c_void_p())
    return ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(context) == _CUDA_NOT_INITIALIZED


def _has_card():
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _read_card():
    import torch

    card = torch.cuda.get_device_properties(0)
    fields = {name: getattr(card, name) for name in dir(card) if not name.startswith("_")}
    return SimpleNamespace(**fields | {"uuid": str(card.uuid)})


def _answer_for_the_card():
    """sglang's imports ask what the card is. Another process looks, and so spares the driver."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch
    from torch import cuda

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other:
        card = other.submit(_read_card).result()

    def answering(ask, answer):
        return lambda *args, **named: ask(*args, **named) if cuda.is_initialized() else answer

    cuda.get_device_properties = answering(cuda.get_device_properties, card)
    cuda.current_device = answering(cuda.current_device, 0)
    torch._C._get_accelerator = answering(torch._C._get_accelerator, torch.device("cuda"))


if __name__ == "__main__":
    import_sglang()
    serve()

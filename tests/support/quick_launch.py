"""`sglang.launch_server` with forked workers, for the CPU.

Importing sglang is nearly all of a tiny server's start, and a spawned worker does it again.
The tests of `make serve` and of an installed package, and all GPU tests, start it the usual way.
"""

import gc
import importlib
import multiprocessing
import runpy

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None  # sglang forces "spawn"
    gc.disable()  # imports leave no garbage, only more and more objects to scan
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()
    gc.enable()
    runpy.run_module("sglang.launch_server", run_name="__main__")

"""Servers forked from one process that has imported sglang, which is most of a start."""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

from scale_seq.serving.process import LoggedProcess


class WarmProcess(LoggedProcess):
    common = None  # the variables with which sglang was imported
    device = None  # for which it was imported

    @classmethod
    def serves(cls, device):
        """There is one fork server, for the first device that a test asks for."""
        cls.device = cls.device or device
        return cls.device == device

    @classmethod
    def prepare(cls, environment):
        """Start the fork server, the first time, and return the variables that it got.

        Those are what a server should get too: using sglang in this process sets many more.
        """
        if cls.common is None:
            cls.common = {"PYTHONUNBUFFERED": "1", **environment}
            path = filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parents[1])])
            variables = cls.common | {"PYTHONPATH": os.pathsep.join(path)}
            multiprocessing.set_forkserver_preload(["support.warm_imports"])
            with mock.patch.dict(os.environ, variables, clear=True):
                multiprocessing.forkserver.ensure_running()
        return dict(cls.common)

    def _start(self, command, environment, output, dies_with_thread):
        atexit.register(self.kill)  # or multiprocessing would wait for it
        return _Forked(command, environment, output.name, self.common)

    def kill(self):
        atexit.unregister(self.kill)
        super().kill()


class _Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        with suppress(ProcessLookupError):  # `kill` takes it for the leader of a group
            while os.getpgid(self.pid) != self.pid:
                time.sleep(0.01)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"the server still runs after {timeout} s"
        return self.poll()


def _serve(command, environment, log, common):
    from support import quick_launch, warm_imports

    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    changed = {name for name, _ in common.items() ^ environment.items()}
    differs = any(name in warm_imports.READ or not name.startswith("SGLANG_") for name in changed)
    if differs or not warm_imports.CAN_FORK:
        os.execve(command[0], command, environment)  # the imports might have gone otherwise
    for name in changed:
        os.environ.pop(name, None)
    os.environ.update({name: environment[name] for name in changed & environment.keys()})
    sys.path[:] = warm_imports.PATH
    sys.argv[1:] = command[command.index("--model-path") :]
    quick_launch.serve()

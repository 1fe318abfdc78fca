"""One server as two nodes on loopback, so that two ranks can share one card.

NCCL refuses two ranks on a card unless it takes them for two hosts. This shows results, not speed.
"""

import contextlib
import time

import requests

from scale_seq.serving.local import HOST, free_port, meeting_in
from support.server import START_SECONDS, Server

OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class TwoNodes(Server):
    """The first node, which takes the requests, and its `follower`."""

    def __init__(self, model, work_dir, flags, *, device="cpu", env=None):
        flags += f" --nnodes 2 --dist-init-addr {HOST}:{free_port()} --disable-custom-all-reduce"
        common = (env or {}) | meeting_in(work_dir / f"nodes-{free_port()}")

        def node(rank):
            host = OVER_LOOPBACK | {"NCCL_HOSTID": f"host{rank}"} if device == "cuda" else {}
            return {"flags": f"{flags} --node-rank {rank}", "device": device, "env": common | host}

        super().__init__(model, work_dir, **node(0))
        self.follower = Server(model, work_dir, **node(1))

    @property
    def log(self):
        return self.follower.log + super().log

    def wait(self):
        """Either node would wait for ever for one that has died."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and self.follower.process.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                if self.follower.get("/ping").ok:
                    return super().wait()
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        ends = super().log[-4000:], self.follower.log[-4000:]
        raise RuntimeError("the nodes are not up:\n" + "\nThe follower:\n".join(ends))

    def stop(self):
        self.follower.stop()
        super().stop()

"""The address, ports and variables of a server on this host. It needs only the standard library."""

from __future__ import annotations

import os
import random
import socket
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
# Without the two addresses, sglang probes a public one to learn its own.
LOOPBACK = {"SGLANG_HOST_IP": HOST, "HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}
CPU_ENGINE = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TRITON_INTERPRET": "1",  # The paged allocator is a Triton kernel.
    "CUDA_VISIBLE_DEVICES": "",
}
SHARING_A_CARD = "--gpu-id-step 2"

# Below the ephemeral range, where a polling client could take the port before the server does.
_PORTS = range(10_000, 30_000)
_claims: list[socket.socket] = []


def meeting_in(file: Path) -> dict[str, str]:
    """Ranks meet through a new file, so that two servers cannot race for one port."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{file}"}


def sharing_a_card() -> dict[str, str]:
    """For two replicas. sglang gives each one entry of this list, which CUDA reads up to the -1."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return {
        "CUDA_VISIBLE_DEVICES": f"{card},-1,{card}",
        "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": "1",
    }


def free_port() -> int:
    """A server binds its port only once it is up, so the port is claimed until we exit."""
    # Not the global generator: two processes that seed it alike would choose the same port.
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            claim = socket.socket(socket.AF_UNIX)
            claim.bind(f"\0scale-seq-port-{port}")  # Linux's abstract names leave no file.
            _claims.append(claim)
            return port
    raise OSError("no free port on loopback")

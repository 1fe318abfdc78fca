"""A network namespace that has only loopback, with a door to each server's HTTP port.

A socket stays in the namespace where it was made. So a door is a socket that listens on our own
loopback and is handed to a process inside, which relays it to the same port there. Run as a
script, this file is that process. The namespace ends with it and its servers.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading

UNSHARE = ["unshare", "--map-root-user", "--net"]


class PrivateNetwork:
    """`Server(..., network=network)` starts a server in it. Clients need not know."""

    def __init__(self):
        self._control, theirs = socket.socketpair()
        with theirs:
            self._relay = subprocess.Popen(
                [*UNSHARE, sys.executable, "-I", __file__], stdin=theirs, start_new_session=True
            )
        # Any sooner, `enter` would lead into the network that the relay has not left yet.
        assert self._control.recv(1), "the network namespace could not be made"
        self.enter = ["nsenter", f"--target={self._relay.pid}", "--net"]
        if os.geteuid():
            self.enter += ["--user", "--preserve-credentials"]

    def open_door(self, address):
        with socket.create_server(address) as door:
            socket.send_fds(self._control, [b"."], [door.fileno()])

    def close(self):
        self._control.close()
        self._relay.wait()


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)  # a client that hangs up must be seen to


def _connect(client):
    refused = contextlib.suppress(ConnectionRefusedError)  # the server is still starting
    with client, refused, socket.create_connection(client.getsockname()) as server:
        replies = _in_background(_copy, server, client)
        _copy(client, server)
        replies.join()


def _keep_door(door):
    while True:
        _in_background(_connect, door.accept()[0])


def _relay():
    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as probe:
        fcntl.ioctl(probe, set_flags, struct.pack("16sH22x", b"lo", up))
    control = socket.socket(fileno=sys.stdin.fileno())
    control.send(b".")
    while doors := socket.recv_fds(control, 1, 1)[1]:
        _in_background(_keep_door, socket.socket(fileno=doors[0]))


if __name__ == "__main__":
    _relay()

"""Ports for a program to bind later."""

import contextlib
import itertools
import os
import socket

# Below those that the kernel and the daemon choose from, and apart for each of xdist's workers.
_FIRST = 12000 + 200 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw39")[2:]) % 40)
_candidates = itertools.cycle(range(_FIRST, _FIRST + 200))


def free_port():
    for port in itertools.islice(_candidates, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"the ports from {_FIRST} on are all taken")

"""Runs a server with a network and a /tmp of its own, and passes connections in to chosen ports.

    python -m torpor.daemon.local_fleet.isolation '{"LISTENING_DESCRIPTOR": PORT}' PROGRAM ARGUMENT...

The working folder becomes that /tmp. No other user of the machine can reach its sockets or its other ports.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import socket
import struct
import sys

from torpor.network.pipes import SocketPipe, relay
from torpor.toolchain import jail

_NEW_NETWORK = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


async def _pass_in(listener: socket.socket, port: int) -> None:
    loop = asyncio.get_running_loop()

    async def carry(client: socket.socket) -> None:
        with client, socket.socket() as server, contextlib.suppress(OSError):
            for each in (client, server):
                if each.family != socket.AF_UNIX:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pipes = SocketPipe(client), SocketPipe(server)
            await loop.sock_connect(server, ("127.0.0.1", port))
            await relay(*pipes)

    listener.setblocking(False)
    async with asyncio.TaskGroup() as group:
        while True:
            try:
                group.create_task(carry((await loop.sock_accept(listener))[0]))
            except OSError:  # out of descriptors, until some connection ends
                await asyncio.sleep(0.1)


async def _pass_all_in(ports: dict[socket.socket, int]) -> None:
    await asyncio.gather(*(_pass_in(*each) for each in ports.items()))


def main(ports: dict[socket.socket, int], command: list[str]) -> None:
    """Set up the namespaces and exec the server, so that it gets the signals and gives the exit status."""
    program = os.open(command[0], os.O_RDONLY)  # it may be under the /tmp that is about to be covered
    jail.become_root(_NEW_NETWORK)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if not os.fork():
        jail.die_with_parent()
        asyncio.run(_pass_all_in(ports))
    for listener in ports:
        listener.close()
    jail.bind(".", "/tmp")
    os.chdir("/tmp")
    os.execve(program, command, os.environ)


if __name__ == "__main__":
    try:
        main(
            {socket.socket(fileno=int(fd)): port for fd, port in json.loads(sys.argv[1]).items()},
            sys.argv[2:],
        )
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[2]} in namespaces of its own ({error}); `torpor doctor` has the fix")

"""The guest agent's socket for commands in the guest. `local` is its client."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import socket

from .agent import Caller, agent
from .local import SOCKET
from .streams import MAX_MESSAGE, CallError

log = logging.getLogger(__name__)


def listen() -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.setblocking(False)
    listener.bind(SOCKET)
    os.chmod(SOCKET, 0o666)
    listener.listen(512)
    agent.background(_accept(listener))


async def _accept(listener: socket.socket) -> None:
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            await asyncio.sleep(0.1)  # out of descriptors
        else:
            agent.background(_serve(connection))


async def _descriptors(connection: socket.socket) -> list[int]:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    await ready.wait()
    loop.remove_reader(connection)
    descriptors = socket.recv_fds(connection, 1, 16)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


async def _serve(connection: socket.socket) -> None:
    """Serve one call, then close the descriptors that are still in `Caller.descriptors`."""
    descriptors = await _descriptors(connection)
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE)
    try:
        request = json.loads(await reader.readline())
        handler = agent.local_methods[request["method"]]
        reply = {"result": await handler(request["params"], Caller(reader, writer, descriptors))}
    except CallError as error:
        reply = {"error": {"code": error.code, "message": error.message}}
    except Exception as error:
        log.exception("a call from the guest failed")
        reply = {"error": {"code": "internal", "message": repr(error)}}
    finally:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    writer.write(json.dumps(reply).encode() + b"\n")
    writer.close()

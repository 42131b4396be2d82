"""Methods that belong to no one feature."""

from __future__ import annotations

import asyncio
import signal
from typing import Any

from ..agent import Caller, agent
from ..standstill import send_as_init
from ..streams import CallError, Stream
from ..tunnel import splice


@agent.method("ping")
async def ping(stream: Stream) -> None:
    pass


@agent.method("configure")
async def configure(stream: Stream) -> None:
    agent.configure(stream.params)


@agent.on_config
def halt(former: dict[str, Any]) -> None:
    """A checkpoint that is restored only to read its files must not go on working."""
    if agent.config.get("halt"):
        send_as_init(-1, signal.SIGKILL)


@agent.method("connect")
async def connect(stream: Stream) -> None:
    """Tunnel to a port on the guest's loopback. One empty message says that it is open."""
    port = stream.params["port"]
    for address in ("127.0.0.1", "::1"):
        try:
            reader, writer = await asyncio.open_connection(address, port, limit=1 << 18)
        except OSError:
            continue
        try:
            await stream.send_message({})
            await splice(stream, reader, writer)
        finally:
            writer.close()
        return
    raise CallError("port_closed", f"nothing listens on port {port} in the sandbox", "UnavailableError")


@agent.local_method("id")
async def identity(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    return {"id": agent.config["id"]}


@agent.local_method("daemon")
async def relay(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """Pass an idempotent call on to the daemon, and repeat it whenever the session changes under it."""
    while True:
        try:
            with agent.open(params["method"], params["params"]) as stream:
                return await stream.result()
        except CallError as error:
            if error.code != "stream_reset" or caller.reader.at_eof():
                raise
            await asyncio.sleep(0.01)

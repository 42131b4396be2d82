"""Methods that belong to no one feature."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from typing import Any

from .. import startup
from ..agent import Caller, agent
from ..quiesce import send_as_init
from ..streams import CallError, Stream
from ..tunnel import dial, splice

_RETRY_SECONDS = 0.1


@agent.method("ping")
async def ping(stream: Stream) -> None:
    pass


@agent.method("configure")
async def configure(stream: Stream) -> None:
    agent.configure(stream.params)


@agent.on_config
def halt(former: dict[str, Any]) -> None:
    """Kill every program in a checkpoint that is restored only to read its files."""
    if agent.config.get("halt"):
        send_as_init(-1, signal.SIGKILL)


@agent.method("connect")
async def connect(stream: Stream) -> None:
    """Tunnel to a port on the guest's loopback. One empty message says that it is open.

    With `patient`, a closed port is tried again while a program that may open it is starting.
    """
    port = stream.params["port"]
    retries = startup.WAIT_SECONDS / _RETRY_SECONDS if stream.params.get("patient") else 0
    while (connection := await dial(port)) is None:
        if retries <= 0 or not startup.is_under_way():
            raise CallError(
                "port_closed", f"nothing listens on port {port} in the sandbox", "UnavailableError"
            )
        retries -= 1
        await asyncio.sleep(_RETRY_SECONDS)
    startup.answered()
    with contextlib.closing(connection[1]):
        await stream.send_message({})
        await splice(stream, *connection)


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

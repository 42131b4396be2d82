"""Waiting for an outside reply: the check that no program runs, and the relay of `torpor request`."""

from __future__ import annotations

import asyncio
import json
import os
import re
from typing import Any

from ..agent import Caller, agent
from ..spawner_client import program_pids
from ..streams import CallError, Stream

_MAX_BODY_BYTES = 32 << 20


@agent.method("activity")
async def activity(stream: Stream) -> dict[str, Any]:
    """Count how often Linux has switched from a program's thread. There is no count while one runs."""
    switches = 0
    try:
        for pid in program_pids():
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/status", "rb") as file:
                    status = file.read()
                if re.search(rb"^State:\s+[RD]", status, re.MULTILINE):
                    return {}
                switches += int(thread) + sum(map(int, re.findall(rb"ctxt_switches:\s+(\d+)", status)))
    except OSError:  # one has just ended, and its parent has work to do
        return {}
    return {"switches": switches}


@agent.local_method("request")
async def request(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """Relay a request whose body has `size` bytes.

    The reply's body comes in counted pieces, then its head.
    """
    own, reply = agent.identity, _Reply(caller)
    params["ticket"] = os.urandom(16).hex()  # by which the daemon knows this request if it comes again
    try:
        body = await caller.reader.readexactly(min(params["size"], _MAX_BODY_BYTES))
        while True:
            try:
                return await reply.ask(params, body)
            except CallError as error:
                if error.code != "stream_reset":
                    raise
            if not agent.config.get("recover") or agent.identity != own or reply.unwanted:
                cause = "a fork, a rollback or a daemon restart"
                raise CallError("request_lost", f"the request was cut off by {cause}; it may have been sent")
    except (ConnectionError, asyncio.IncompleteReadError):
        return {}


class _Reply:
    """Passes a reply to the caller. When the request is repeated, bytes already passed on are skipped."""

    def __init__(self, caller: Caller) -> None:
        self._caller, self._passed_on = caller, 0
        self.unwanted = False

    async def ask(self, params: dict[str, Any], body: bytes) -> dict[str, Any]:
        def hung_up(done: asyncio.Future[bytes]) -> None:
            if not done.cancelled():
                self.unwanted = True
                stream.reset()

        with agent.open("request", params) as stream:
            await stream.send(body)
            hang_up = asyncio.ensure_future(self._caller.reader.read(1))
            hang_up.add_done_callback(hung_up)
            try:
                head, offset = await stream.receive_message(), 0
                async for data in stream:
                    unsent, offset = data[max(0, self._passed_on - offset) :], offset + len(data)
                    self._passed_on += len(unsent)
                    self._caller.writer.write(json.dumps({"piece": len(unsent)}).encode() + b"\n" + unsent)
                    await self._caller.writer.drain()
            finally:
                hang_up.cancel()
                await asyncio.wait([hang_up])
            return head or {}

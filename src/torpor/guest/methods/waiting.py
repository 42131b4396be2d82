"""Waiting for a reply: whether the guest does nothing else, and the agent's half of `torpor request`."""

from __future__ import annotations

import asyncio
import json
import os
from typing import Any

from ..agent import Caller, agent
from ..frames import MAX_PAYLOAD
from ..streams import CallError, Stream

_LOOKS, _BETWEEN_LOOKS = 6, 0.002


def _runs(path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 256).rpartition(b")")[2][1:2] in (b"R", b"D")
        finally:
            os.close(descriptor)
    except OSError:
        return True  # it has just ended, and its parent has work to do


def _anything_runs() -> bool:
    try:
        return any(
            _runs(f"/proc/{pid}/task/{thread}/stat")
            for pid in os.listdir("/proc")
            if pid.isdigit() and pid != "1"
            for thread in os.listdir(f"/proc/{pid}/task")
        )
    except OSError:
        return True


@agent.method("idle")
async def idle(stream: Stream) -> dict[str, Any]:
    """A thaw makes every thread run for a moment, and timers that are overdue may take a few more."""
    for _ in range(_LOOKS):
        await asyncio.sleep(_BETWEEN_LOOKS)
        if not _anything_runs():
            return {"idle": True}
    return {"idle": False}


@agent.local_method("request")
async def request(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """The caller sends `size` bytes of body. It gets the reply's body in counted pieces, then its head."""
    try:
        with agent.open("request", params) as stream:
            left = params["size"]
            while left and (data := await caller.reader.read(min(left, MAX_PAYLOAD))):
                left -= len(data)
                await stream.send(data)
            hang_up = asyncio.ensure_future(caller.reader.read(1))
            hang_up.add_done_callback(lambda done: None if done.cancelled() else stream.reset())
            try:
                head = await stream.receive_message()
                async for data in stream:
                    caller.writer.write(json.dumps({"piece": len(data)}).encode() + b"\n" + data)
                    await caller.writer.drain()
            finally:
                hang_up.cancel()
            return head or {}
    except ConnectionError:
        return {}
    except CallError as error:
        if error.code != "stream_reset":
            raise
        message = "the request was cut off by a fork, a rollback or a daemon restart; it may have been sent"
        raise CallError("request_lost", message) from None

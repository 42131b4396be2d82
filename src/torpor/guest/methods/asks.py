"""The guest's part in approvals: relays `torpor ask` to the daemon, and reads guarded files."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import stat
from typing import Any

from .. import paths, spawning, users
from ..agent import Caller, agent
from ..streams import CallError, Stream
from .processes import table

_PIECE = 1 << 18

waiting: set[str] = set()  # the token of each `torpor ask` that has no answer yet


class _Run:
    """An approved command. `asker` is the pid of its `torpor ask`."""

    def __init__(self, asker: int, ended: asyncio.Task[bytes]) -> None:
        self.asker, self.ended, self.interrupted = asker, ended, False


_running: dict[str, _Run] = {}  # by approval


async def _digest(path: bytes, keep: int, limit: int) -> tuple[dict[str, Any], bytes]:
    digest, size, kept = hashlib.sha256(), 0, bytearray()
    found: dict[str, Any] = {"path": path.decode(errors="replace")}
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return found | {"problem": "not a regular file"}, b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", 0) as file:
            while max(size, status.st_size) <= limit and (piece := file.read(_PIECE)):
                digest.update(piece)
                size += len(piece)
                kept += piece[: keep - len(kept)]
                await asyncio.sleep(0)
    except OSError as error:
        return found | {"problem": error.strerror or "unreadable"}, b""
    return found | {"size": max(size, status.st_size), "sha256": digest.hexdigest()}, bytes(kept)


@agent.method("asks.guards")
async def guards(stream: Stream) -> None:
    """For each path, send a message with its digest, then its first bytes, up to `keep` bytes in all."""
    user, keep = users.resolve(None), stream.params["keep"]
    for path in stream.params["paths"]:
        most = min(keep, stream.params["keep_each"])
        found, kept = await _digest(paths.locate(path, user), most, stream.params["limit"])
        keep -= len(kept)
        await stream.send_message(found | {"kept": len(kept)})
        await stream.send(kept)


@agent.method("asks.waiting")
async def list_waiting(stream: Stream) -> dict[str, Any]:
    return {"tokens": list(waiting)}


@agent.method("asks.interrupt")
async def interrupt(stream: Stream) -> None:
    """Kill these approvals' commands, which a recovery has restored. Each `torpor ask` then asks again."""
    for approval_id in stream.params["approvals"]:
        if (run := _running.get(approval_id)) is None or run.ended.done():
            continue
        run.interrupted = True
        while (pids := _processes_of(approval_id, run.asker)) or not run.ended.done():
            for pid in pids:
                spawning.send_signal(pid, signal.SIGKILL)
            await asyncio.sleep(0.005)


def _processes_of(approval_id: str, asker: int) -> set[int]:
    """The asker's descendants, and those that have left it and still name the approval."""
    everyone, found = list(spawning.list_processes()), {asker}
    for one in everyone:
        with contextlib.suppress(OSError), open(f"/proc/{one.pid}/environ", "rb") as file:
            if f"TORPOR_APPROVAL={approval_id}".encode() in file.read().split(b"\0"):
                found.add(one.pid)
    return spawning.with_descendants(found, everyone) - {asker}


async def _call(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """Call the daemon, and retry after each new session. `attempt` says whether the identity has changed."""
    attempt = "first"
    while True:
        identity = agent.identity
        try:
            with agent.open(method, params | {"attempt": attempt}) as stream:
                return await stream.result()
        except CallError as error:
            if error.code not in ("stream_reset", "daemon_stopping"):
                raise
        if attempt != "first" and identity == agent.identity:
            await asyncio.sleep(0.002)
        attempt = "repeated" if identity == agent.identity else "moved"


@agent.local_method("ask")
async def ask(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """Serve `torpor ask`. If its command may run, answer early and read back a line with the exit code."""
    token = os.urandom(16).hex()
    waiting.add(token)
    session, pid = params.pop("session"), params.pop("pid")
    execs = (each.id for each in table.values() if each.pid == session and not each.spec.get("background"))
    askers = (each.id for each in reversed(table.values()) if each.pid == session)
    origin = {"exec": next(execs, None), "process": next(askers, None)}
    asking = agent.background(_call("ask", {"ask": params, "token": token, **origin}))
    reply = agent.background(_line(caller))
    run = _Run(pid, reply)
    answer: dict[str, Any] = {"id": ""}
    try:
        await asyncio.wait([asking, reply], return_when=asyncio.FIRST_COMPLETED)
        waiting.discard(token)
        if asking.done():
            answer = dict(asking.result())
            if not answer["run"]:
                return answer
            _running[answer["id"]] = run
            caller.writer.write(json.dumps({"result": answer}).encode() + b"\n")
        asking.cancel()
        line = await reply
        exit_code = int(line) if line and not run.interrupted else None
        await _call("ask.ended", {"token": token, "exit_code": exit_code})
        return {"again": run.interrupted}
    finally:
        if _running.get(answer["id"]) is run:
            del _running[answer["id"]]
        reply.cancel()


async def _line(caller: Caller) -> bytes:
    with contextlib.suppress(OSError):
        return await caller.reader.readline()
    return b""

"""Runs the archive's jobs in worker processes, for the daemon.

A job has a process to itself. Its memory and its hold on the interpreter are then not the daemon's, and a
job that is stuck on a silent bucket ends at once when cancelled: any job may be killed at any point.
"""

from __future__ import annotations

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torpor import errors
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.chunks.parallel import Progress, no_progress

_MAX_LINE_BYTES = 64 << 20
_IDLE_SECONDS = 30


async def run(location: Location, job: str, progress: Progress = no_progress, **arguments: Any) -> Any:
    """Do one job, and leave no process."""
    workers = Workers()
    try:
        return await workers.run(location, job, progress, **arguments)
    finally:
        await workers.close()


class Workers:
    """A pool of worker processes.

    An idle one waits a while for another job, since starting a process takes longer than most jobs.
    The last `kept` of them are never retired.
    """

    def __init__(self, kept: int = 0) -> None:
        self._kept = kept
        self._idle: dict[Process, asyncio.TimerHandle] = {}
        self._ending: set[asyncio.Task[int]] = set()

    async def run(
        self, location: Location, job: str, progress: Progress = no_progress, **arguments: Any
    ) -> Any:
        """Do one of the jobs in `worker`."""
        process = await self._take()
        try:
            request = {"location": asdict(location), "job": job, "arguments": arguments}
            result = await _ask(process, request, progress)
        except BaseException:
            await asyncio.shield(self._end(process))
            raise
        self._idle[process] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, process)
        return result

    async def close(self) -> None:
        for process in list(self._idle):
            self._end(process)
        await asyncio.gather(*self._ending)

    async def _take(self) -> Process:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.returncode is None:
                return process
            self._end(process)
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "torpor.checkpoints.archive.worker"),
            stdin=PIPE,
            stdout=PIPE,
            limit=_MAX_LINE_BYTES,
            start_new_session=True,
        )

    def _retire(self, process: Process) -> None:
        if len(self._idle) > self._kept:
            self._end(process)

    def _end(self, process: Process) -> asyncio.Task[int]:
        assert process.stdin
        if timer := self._idle.pop(process, None):
            timer.cancel()
        with suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        self._ending.add(ending := asyncio.create_task(process.wait()))
        ending.add_done_callback(self._ending.discard)
        return ending


async def _ask(process: Process, request: dict[str, Any], progress: Progress) -> Any:
    assert process.stdin and process.stdout
    if not process.stdin.is_closing():  # the pipe stays open: its end tells the worker that the daemon died
        process.stdin.write(json.dumps(request).encode() + b"\n")
    while (line := await process.stdout.readline()).endswith(b"\n"):
        message = json.loads(line)
        if "error" in message:
            raise errors.from_json(message["error"])
        if "result" in message:
            return message["result"]
        progress(*message["progress"])
    raise errors.UnavailableError(
        f"the archive's {request['job']} was cut short (exit status {await process.wait()}); nothing is lost",
        code="archive_interrupted",
    )

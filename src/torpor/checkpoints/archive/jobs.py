"""The daemon's side of the archive.

Each job runs in a process of its own. Its memory and its hold on the interpreter are then not the daemon's,
and a job that is stuck on a silent bucket ends at once when cancelled: any job may be killed at any point.
"""

from __future__ import annotations

import asyncio
import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torpor import errors
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.archive.parallel import Progress, unwatched

_MAX_LINE_BYTES = 64 << 20


async def run(location: Location, job: str, progress: Progress = unwatched, **arguments: Any) -> Any:
    """Do one of the jobs in `worker`."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "torpor.checkpoints.archive.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=_MAX_LINE_BYTES,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        # The pipe stays open: the worker takes its end for the daemon's death.
        request = {"location": asdict(location), "job": job, "arguments": arguments}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        while (line := await process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "error" in message:
                raise errors.from_json(message["error"])
            if "result" in message:
                return message["result"]
            progress(*message["progress"])
        raise errors.UnavailableError(
            f"the archive's {job} was cut short (exit status {await process.wait()}); nothing is lost",
            code="archive_interrupted",
        )
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        await process.wait()

"""The process that does the archive's jobs.

It reads a line of JSON for each, and writes progress and a result.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import json
import os
import queue
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torpor import faults
from torpor.checkpoints.archive import fetch, gc, save, verify
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.archive.store import MARKER, Archive
from torpor.checkpoints.chunks.parallel import Progress
from torpor.errors import DamagedError, TorporError, UnavailableError

_REPORT_EVERY = 0.2
_PROBE = "torpor-archive.probe"


def _check(archive: Archive, progress: Progress) -> None:
    """Try each right that the archive needs."""
    archive.bucket.sizes("projects")
    archive.check(writing=False)
    archive.bucket.put(_PROBE, b"")
    archive.bucket.delete(_PROBE)


def _save(
    archive: Archive,
    progress: Progress,
    project: str,
    name: str,
    sources: list[Any],
    about: Any,
    read_back: bool,
) -> dict[str, int]:
    archive.check(writing=True)
    with archive.chunk_store(project) as chunk_store:
        parts = [save.Source(**source) for source in sources]
        save.save(chunk_store, name, parts, about, read_back=read_back, progress=progress)
        return {"new_bytes": chunk_store.written_bytes}


def _describe(archive: Archive, progress: Progress, project: str, name: str) -> dict[str, Any]:
    archive.check(writing=False)
    with archive.chunk_store(project) as chunk_store:
        return fetch.find(chunk_store, name).about


def _fetch(
    archive: Archive,
    progress: Progress,
    project: str,
    name: str,
    targets: dict[str, str],
    seeds: Sequence[tuple[str, str, str]] = (),
) -> None:
    archive.check(writing=False)
    with archive.chunk_store(project) as chunk_store:
        paths = {label: Path(path) for label, path in targets.items()}
        fetch.fetch(chunk_store, fetch.find(chunk_store, name), paths, progress, seeds)


def _forget(archive: Archive, progress: Progress, project: str, names: list[str]) -> None:
    with archive.chunk_store(project) as chunk_store:
        for name in names:
            archive.bucket.delete(chunk_store.key("manifests", name))
            faults.point("gc.manifest_deleted")


def _collect(archive: Archive, progress: Progress, project: str, **options: Any) -> dict[str, Any]:
    archive.check(writing=False)
    with archive.chunk_store(project) as chunk_store:
        return asdict(gc.collect(chunk_store, **options))


def _verify(archive: Archive, progress: Progress, project: str, expected: list[str]) -> dict[str, Any]:
    archive.check(writing=False)
    with archive.chunk_store(project) as chunk_store:
        report = verify.verify(chunk_store, set(expected), progress)
    try:
        archive.read_marker()
    except DamagedError:
        report.damage.append(
            verify.Damage(MARKER, "it cannot be read; delete it, and it will be written again")
        )
    return asdict(report)


_JOBS: dict[str, Callable[..., Any]] = {
    "check": _check,
    "save": _save,
    "describe": _describe,
    "fetch": _fetch,
    "forget": _forget,
    "collect": _collect,
    "verify": _verify,
}


_open = functools.lru_cache(maxsize=1)(Archive)  # which keeps its connections


def _send(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def _do(request: dict[str, Any]) -> Any:
    reported = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_EVERY:
            reported = time.monotonic()
            _send(progress=[done, total])

    archive = _open(Location(**request["location"]))
    try:
        return _JOBS[request["job"]](archive, progress, **request["arguments"])
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
    # The index is only a cache, and every job is safe to repeat.
    for path in Path(archive.location.index_folder).glob(f"{request['arguments']['project']}.*"):
        path.unlink(missing_ok=True)
    return _JOBS[request["job"]](archive, progress, **request["arguments"])


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    # Not `sys.stdin`, whose lock this thread would still hold when the interpreter ends.
    for line in open(0, "rb", closefd=False):  # noqa: SIM115
        requests.put(line)
    os._exit(1)  # the daemon has gone


def main() -> None:
    """Do jobs until one fails."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # in a shutdown, the daemon ends it when it is done
        signal.signal(number, signal.SIG_IGN)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)
    try:
        while True:
            _send(result=_do(json.loads(requests.get())))
            trim(0)
    except TorporError as error:
        _send(error=error.to_json())
    except (OSError, sqlite3.OperationalError) as error:
        if isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        else:
            full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        message = "the disk that holds TORPOR_HOME is full; free some space" if full else str(error)
        _send(error=UnavailableError(message, code="host_disk_full" if full else "storage_failed").to_json())


if __name__ == "__main__":
    main()

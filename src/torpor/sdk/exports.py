"""Exporting a sandbox to one file, and importing it again."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torpor.errors import InvalidError, UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.client import Client
from torpor.sdk.values import segment

File = str | os.PathLike[str] | BinaryIO
ExportProgress = Callable[[int], object]  # takes the bytes moved so far

_PIECE = 1 << 20


@contextlib.contextmanager
def _opened(file: File, mode: str) -> Iterator[BinaryIO]:
    """Open a path, or pass an open file through.

    A file that is written takes its name only once it is whole, so a failure costs no earlier export.
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file)
    try:
        if mode == "rb" or (path.exists() and not path.is_file()):
            with path.open("rb") if mode == "rb" else path.open("wb") as opened:
                yield opened
            return
        staged = path.with_name(f".torpor-{os.urandom(6).hex()}.part")
        try:
            with open(staged, "xb", opener=functools.partial(os.open, mode=0o600)) as written:
                yield written
                written.flush()
                os.fsync(written.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        verb = "read" if mode == "rb" else "write"
        raise InvalidError(f"cannot {verb} {path}: {error.strerror or error}", code="local_file") from error


async def _retry_from_start(client: Client, file: BinaryIO, attempt: Callable[[BinaryIO], Any]) -> Any:
    """Run a transfer, and begin it again after a broken connection if the file can seek."""
    start = file.tell() if file.seekable() else None
    if start is None:
        await client.json("GET", "/archive")  # this starts the daemon, which the one attempt cannot
    count = 0
    while True:
        try:
            return await attempt(file)
        except UnavailableError as error:
            if start is None:
                raise
            await client.before_retry(error, count)
            file.seek(start)
            count += 1


async def export(client: Client, reference: str, file: File, progress: ExportProgress | None = None) -> int:
    async def attempt(target: BinaryIO) -> int:
        size = 0
        async with client.stream("POST", f"/sandboxes/{segment(reference)}/export") as reply:
            while piece := await reply.piece():
                await client.offload(functools.partial(target.write, piece))
                size += len(piece)
                if progress is not None:
                    progress(size)
        if target.seekable() and os.path.isfile(getattr(target, "name", "")):
            target.truncate()  # an earlier attempt may have been longer
        return size

    with _opened(file, "wb") as target:
        return int(await _retry_from_start(client, target, attempt))


async def import_(
    client: Client, file: File, params: dict[str, Any], key: str, progress: ExportProgress | None
) -> Any:
    """Upload an export, and return the description of the sandbox that it became."""

    async def pieces(source: BinaryIO) -> AsyncGenerator[bytes, None]:
        size = 0
        while piece := await client.offload(lambda: source.read(_PIECE)):
            yield piece
            size += len(piece)
            if progress is not None:
                progress(size)

    async def attempt(source: BinaryIO) -> Any:
        async with client.stream("POST", "/imports", params=params, content=pieces(source), key=key) as reply:
            return json.loads(await reply.read())

    with _opened(file, "rb") as source:
        return await _retry_from_start(client, source, attempt)


class ExportCalls(SandboxHandle):
    async def export(self, file: File, *, progress: ExportProgress | None = None) -> int:
        """Write its present state, and all that it runs on, to one file. Returns the file's size."""
        return await export(self._client, self.id, file, progress)

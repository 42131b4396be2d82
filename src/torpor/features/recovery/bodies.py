"""Stores the bytes that go with a journal entry: in its row if they are few, and else in a durable file."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import secrets
from collections.abc import AsyncIterator, Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from torpor import durable
from torpor.errors import DamagedError

INLINE_BYTES = 256 << 10

_PIECE = 1 << 20


@dataclasses.dataclass(frozen=True)
class StoredBody:
    """Where a body is stored.

    The fields are named as the columns are. A file's name ends with the digest of its bytes.
    """

    body: bytes | None = None
    body_file: str | None = None


class Spool:
    """Collects a body as it arrives, in memory and then in a file. `finish` or `discard` must follow."""

    def __init__(self, folder: Path) -> None:
        self._staged = folder / secrets.token_hex(12)
        self._held = bytearray()
        self._file: BinaryIO | None = None
        self._hasher = blake3()
        self.size = 0

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()

    async def add(self, data: bytes) -> None:
        self._held += data
        self._hasher.update(data)
        self.size += len(data)
        if len(self._held) > (_PIECE if self._file else INLINE_BYTES):
            held, self._held = self._held, bytearray()
            self._file = self._file or self._staged.open("wb", buffering=_PIECE)
            await asyncio.to_thread(self._file.write, held)

    async def finish(self, *, lasting: bool = True) -> StoredBody:
        if self._file is None:
            return StoredBody(bytes(self._held))
        return await asyncio.to_thread(self._publish, self._file, lasting)

    def _publish(self, file: BinaryIO, lasting: bool) -> StoredBody:
        with file:
            file.write(self._held)
            file.flush()
            if lasting:
                os.fsync(file.fileno())
        target = self._staged.with_suffix(f".{self.digest}")
        durable.publish(self._staged, target)
        return StoredBody(body_file=target.name)

    async def discard(self) -> None:
        if self._file is not None:
            await asyncio.shield(asyncio.to_thread(self._remove, self._file))

    def _remove(self, file: BinaryIO) -> None:
        self._staged.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            file.close()


class Bodies:
    """The folder of body files, which is the only part of the journal outside the records."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def path(self, name: str) -> Path:
        return self._folder / name

    @contextlib.asynccontextmanager
    async def spool(self) -> AsyncIterator[Spool]:
        spool = Spool(self._folder)
        try:
            yield spool
        finally:
            await spool.discard()

    async def read(self, body: StoredBody) -> AsyncIterator[bytes]:
        if body.body:
            yield body.body
        if body.body_file:
            with (self._folder / body.body_file).open("rb") as file:
                while data := await asyncio.to_thread(file.read, _PIECE):
                    yield data

    async def check(self, body: StoredBody) -> None:
        if body.body_file is None:
            return
        path = self._folder / body.body_file
        with contextlib.suppress(OSError):
            if await asyncio.to_thread(durable.digest, path) == path.suffix[1:]:
                return
        raise DamagedError(f"its journal is damaged: {path} is not what was written", code="journal_damaged")

    def remove(self, names: Iterable[str | None]) -> None:
        for name in filter(None, names):
            (self._folder / name).unlink(missing_ok=True)

    def sweep(self, keep: Collection[str]) -> None:
        self.remove([path.name for path in self._folder.iterdir() if path.name not in keep])

"""Transactions, run off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import shutil
import sqlite3
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from torpor.errors import DamagedError, UnavailableError
from torpor.records import migrations, sqlite_files
from torpor.records.mirror import Mirror
from torpor.records.stamp import Stamp

T = TypeVar("T")

READERS = 4
_RESERVE_BYTES, _SLICE_BYTES = 8 << 20, 256 << 10
_freeing = contextvars.ContextVar("freeing", default=False)


def after_commit(connection: sa.Connection, callback: Callable[[], None]) -> None:
    """Have the event loop call this once the transaction is durable."""
    connection.info["after_commit"].append(callback)


def _log_failure(write: asyncio.Future[Any]) -> None:
    if not write.cancelled() and (error := write.exception()):
        logging.getLogger(__name__).error("a record was not written: %s", error)


def sqlite_engine(path: Path, begin: str = "BEGIN", size: int = 1) -> sa.Engine:
    """An engine for a file that must exist, so that if it is moved away, no empty one takes its place."""

    def connect() -> sqlite3.Connection:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        if not path.exists():
            message = f"the records in {path} are missing; put them back, or run `torpor repair`"
            raise DamagedError(message, code="records_missing")
        return sqlite3.connect(uri, 30, isolation_level=None, check_same_thread=False, uri=True)

    engine = sa.create_engine(
        "sqlite://", creator=connect, poolclass=sa.QueuePool, pool_size=size, hide_parameters=True
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")
        # For searches, since SQLite's own knows only ASCII.
        connection.create_function("lower", 1, lambda text: text and str(text).lower(), deterministic=True)

    @sa.event.listens_for(engine, "begin")
    def start(connection: sa.Connection) -> None:
        connection.exec_driver_sql(begin)

    return engine


@contextlib.contextmanager
def freeing_space() -> Iterator[None]:
    """Mark the block's writes as ones that lead to free disk space.

    Only they may use the last of the reserve.
    """
    token = _freeing.set(True)
    try:
        yield
    finally:
        _freeing.reset(token)


class _Reserve:
    """Disk space that is kept back, so that a sandbox can still be terminated when the disk is full.

    It is given up a slice at a time, because whatever filled the disk takes what the records leave.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._held = path, path.stat().st_size if path.exists() else 0

    def spend(self) -> bool:
        if self._held - _SLICE_BYTES < (0 if _freeing.get() else _RESERVE_BYTES // 2):
            return False
        self._held -= _SLICE_BYTES
        with contextlib.suppress(OSError):
            os.truncate(self._path, self._held)
        return True

    def renew(self) -> None:
        with contextlib.suppress(OSError):
            if self._held < _RESERVE_BYTES and shutil.disk_usage(self._path.parent).free > 4 * _RESERVE_BYTES:
                with self._path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
                self._held = _RESERVE_BYTES


class Records(ABC):
    """The database, as transactions that behave as if they ran one at a time.

    A transaction may be run again, so it must have no effect outside the database.
    """

    def __init__(self) -> None:
        self._writing = ThreadPoolExecutor(1, "records-write")
        self._reading = ThreadPoolExecutor(READERS, "records-read")
        self._later: deque[Callable[[sa.Connection], object]] = deque()
        self._latest: asyncio.Future[None] | None = None

    @abstractmethod
    def _view(self, work: Callable[[sa.Connection], T]) -> T: ...

    @abstractmethod
    def _commit(self, work: Callable[[sa.Connection], T]) -> T: ...

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` on one consistent view. It must not write."""
        return await asyncio.get_running_loop().run_in_executor(self._reading, self._view, work)

    async def read_inline(self, work: Callable[[sa.Connection], T]) -> T:
        """Like `read`, for work that fetches a row or two by their keys. It may run on the event loop."""
        return await self.read(work)

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in one transaction, which is on stable storage when this returns."""
        writing = self._submit(lambda loop: self._write(loop, work))
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:
            writing.add_done_callback(_log_failure)  # nobody else will hear of it
            raise

    def write_later(self, work: Callable[[sa.Connection], object]) -> None:
        """Queue `work` ahead of every later write, without waiting. A failure is logged."""
        context = contextvars.copy_context()
        self._later.append(lambda connection: context.run(work, connection))
        self._latest = self._submit(self._write_queued)
        self._latest.add_done_callback(_log_failure)

    def _write_queued(self, loop: asyncio.AbstractEventLoop) -> None:
        """Write everything that is queued in one transaction, so that it shares one flush."""
        if batch := [self._later.popleft() for _ in range(len(self._later))]:
            self._write(loop, lambda connection: [work(connection) for work in batch])

    async def flush(self) -> None:
        """Wait for what `write_later` has been given so far."""
        if self._latest is not None and not self._latest.done():
            await asyncio.wait([self._latest])

    def _submit(self, turn: Callable[[asyncio.AbstractEventLoop], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._writing, contextvars.copy_context().run, lambda: turn(loop))

    def _write(self, loop: asyncio.AbstractEventLoop, work: Callable[[sa.Connection], T]) -> T:
        callbacks: list[Callable[[], None]] = []

        def attempt(connection: sa.Connection) -> T:
            callbacks.clear()
            connection.info["after_commit"] = callbacks
            return work(connection)

        result = self._commit(attempt)
        for callback in callbacks:
            loop.call_soon_threadsafe(callback)
        return result

    def close(self) -> None:
        self._writing.shutdown()
        self._reading.shutdown()


class LocalRecords(Records):
    """A single host's records, in SQLite."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.exists():
            path.touch(0o600)
        self._writer = sqlite_engine(path, "BEGIN IMMEDIATE")
        self._reader = sqlite_engine(path, "BEGIN", READERS + 1)
        self._reserve = _Reserve(path.with_suffix(".reserve"))
        try:
            migrations.upgrade(self._writer)
        except sa.exc.DatabaseError as error:
            raise DamagedError(
                f"cannot open the records in {path}: {error.orig}", code="records_damaged"
            ) from error

    async def read_inline(self, work: Callable[[sa.Connection], T]) -> T:
        # A reader never waits for the writer, and a hop to a thread would cost more than the read.
        return self._view(work)

    def _view(self, work: Callable[[sa.Connection], T]) -> T:
        with self._reader.begin() as connection:
            return work(connection)

    def _commit(self, work: Callable[[sa.Connection], T]) -> T:
        while True:
            try:
                result = self._attempt(work)
            except UnavailableError as error:
                if error.code != "host_disk_full" or not self._reserve.spend():
                    raise
            else:
                self._reserve.renew()
                return result

    def _attempt(self, work: Callable[[sa.Connection], T]) -> T:
        try:
            return self._transact(work)
        except sa.exc.OperationalError as error:
            # A full disk is an I/O error to SQLite when, for one, the log's index cannot grow.
            code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
            if code not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise
            message = f"cannot write the records ({error.orig}); free space on the host's disk"
            raise UnavailableError(message, code="host_disk_full") from error

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        with self._writer.begin() as connection:
            return work(connection)

    def close(self) -> None:
        super().close()
        self._reader.dispose()
        self._writer.dispose()


class HomeRecords(LocalRecords):
    """A home's `records.db`, with the stamp and the mirror that follow it."""

    def __init__(self, home: Path) -> None:
        super().__init__(home / sqlite_files.NAME)
        self._stamp, self._mirror = Stamp(home), Mirror(home)
        with self._writer.connect() as connection:
            self._mirror.open(sqlite_files.driver(connection))
        # Open every reader now, so that each holds this file even if it is moved or another takes its name.
        for reader in [self._reader.connect() for _ in range(READERS + 1)]:
            reader.close()
        if self._stamp.is_new:
            self._commit(lambda connection: None)

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        with self._writer.connect() as connection:
            self._mirror.begin(sqlite_files.driver(connection))
            with connection.begin():
                result = work(connection)
                if counts := bool(self._mirror.changes) or self._stamp.is_new:
                    self._stamp.count(connection)
            if counts:
                self._stamp.committed(flush=not self._mirror.committed())
        return result

    def close(self) -> None:
        super().close()
        self._mirror.close()

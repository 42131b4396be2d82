"""Transactions, run off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import shutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from torpor.errors import DamagedError, UnavailableError
from torpor.records import migrations

T = TypeVar("T")

metadata = sa.MetaData()
# SQLite numbers rows by itself only for a key that is declared INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_READERS = 4
_RESERVE_BYTES = 8 << 20


def after_commit(connection: sa.Connection, callback: Callable[[], None]) -> None:
    """Have the event loop call this once the transaction is durable."""
    connection.info["after_commit"].append(callback)


def _log_failure(write: asyncio.Future[None]) -> None:
    if not write.cancelled() and (error := write.exception()):
        logging.getLogger(__name__).error("a record was not written: %s", error)


def _engine(path: Path, begin: str, size: int) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        pool_size=size,
        hide_parameters=True,
        connect_args={"timeout": 30, "isolation_level": None},
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def start(connection: sa.Connection) -> None:
        connection.exec_driver_sql(begin)

    return engine


class _Reserve:
    """Disk space that is kept back, so that a sandbox can still be terminated when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path, self._held = path, path.exists()

    def spend(self) -> bool:
        held, self._held = self._held, False
        self._path.unlink(missing_ok=True)
        return held

    def renew(self) -> None:
        with contextlib.suppress(OSError):
            if not self._held and shutil.disk_usage(self._path.parent).free > 4 * _RESERVE_BYTES:
                with self._path.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
                self._held = True


class Records:
    def __init__(self, path: Path) -> None:
        self._writer = _engine(path, "BEGIN IMMEDIATE", 1)
        self._reader = _engine(path, "BEGIN", _READERS)
        self._writing = ThreadPoolExecutor(1, "records-write")
        self._reading = ThreadPoolExecutor(_READERS, "records-read")
        self._reserve = _Reserve(path.with_suffix(".reserve"))
        self._later: deque[Callable[[sa.Connection], object]] = deque()
        self._latest: asyncio.Future[None] | None = None
        try:
            migrations.upgrade(self._writer)
        except sa.exc.DatabaseError as error:
            raise DamagedError(
                f"cannot open the records in {path}: {error.orig}", code="records_damaged"
            ) from error

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` on one consistent view. It must not write."""

        def run() -> T:
            with self._reader.begin() as connection:
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(self._reading, run)

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in one transaction, which is on stable storage when this returns."""
        return await asyncio.shield(self._submit(work))

    def write_later(self, work: Callable[[sa.Connection], object]) -> None:
        """Queue `work` ahead of every later write, without waiting. A failure is logged."""
        context = contextvars.copy_context()
        self._later.append(lambda connection: context.run(work, connection))
        self._latest = self._submit(self._write_queued)
        self._latest.add_done_callback(_log_failure)

    def _write_queued(self, connection: sa.Connection) -> None:
        """All that has queued up shares one flush, and the transactions behind this one find nothing."""
        for _ in range(len(self._later)):
            self._later.popleft()(connection)

    async def caught_up(self) -> None:
        """Wait for what `write_later` has been given so far."""
        if self._latest is not None and not self._latest.done():
            await asyncio.wait([self._latest])

    def _submit(self, work: Callable[[sa.Connection], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()

        def attempt() -> T:
            callbacks: list[Callable[[], None]] = []
            try:
                with self._writer.begin() as connection:
                    connection.info["after_commit"] = callbacks
                    result = work(connection)
            except sa.exc.OperationalError as error:
                if "disk" not in str(error.orig):
                    raise
                message = f"cannot write the records ({error.orig}); free space on the host's disk"
                raise UnavailableError(message, code="host_disk_full") from error
            for callback in callbacks:
                loop.call_soon_threadsafe(callback)
            return result

        def run() -> T:
            try:
                result = attempt()
            except UnavailableError as error:
                if error.code != "host_disk_full" or not self._reserve.spend():
                    raise
                return attempt()
            self._reserve.renew()
            return result

        return loop.run_in_executor(self._writing, contextvars.copy_context().run, run)

    def close(self) -> None:
        self._writing.shutdown()
        self._reading.shutdown()
        self._reader.dispose()
        self._writer.dispose()

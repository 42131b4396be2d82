"""A fleet's records, in PostgreSQL.

Writes are serializable, so they behave as on SQLite, where they take turns. Each begins by updating this
host's row in `fences`, under the epoch of its lease. That shuts out a host which has been given up, and
leaves a mark by which a commit whose answer was lost can be told from one that failed.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import StrDumperUnknown

from torpor.errors import DamagedError, InvalidError, SetupError, UnavailableError
from torpor.records import migrations
from torpor.records.database import READERS, Records
from torpor.records.hosts import fences
from torpor.records.stamp import Stamp, reached, went_back

T = TypeVar("T")

_READ_RETRY_SECONDS, _WRITE_RETRY_SECONDS = 20, 60  # how long a call waits out an outage
_RECONNECT_SECONDS = 0.2
_COLLISIONS = ("40001", "40P01")  # a serialization failure, and a deadlock
_IDLE_TOO_LONG = "25P03"

_OWN = fences.c.name == sa.bindparam("host")
_PASS_FENCE = fences.update().where(_OWN, fences.c.epoch == sa.bindparam("lease"))
_LAST = sa.select(fences.c.last_write).where(_OWN).with_for_update()


class _TextDumper(StrDumperUnknown):
    """Replaces NUL and lone surrogates: a guest's output may have them, and PostgreSQL's text cannot."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode(errors="replace")


def _parse(url: str) -> dict[str, Any]:
    scheme, _, rest = url.lstrip("\ufeff").strip().partition("://")
    if scheme.lower().partition("+")[0] in ("postgres", "postgresql"):
        with contextlib.suppress(psycopg.Error):
            return conninfo_to_dict(f"postgresql://{rest}")
    message = "TORPOR_DATABASE_URL must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
    raise InvalidError(message, code="invalid_setting")


def _reason(error: sa.exc.DBAPIError) -> str:
    return " ".join(str(error.orig).split())[:400]


def _is_transient(error: sa.exc.DBAPIError) -> bool:
    state = getattr(error.orig, "sqlstate", None)
    return (
        error.connection_invalidated or isinstance(error, sa.exc.OperationalError) or state == _IDLE_TOO_LONG
    )


class SharedRecords(Records):
    def __init__(
        self,
        url: str,
        host_name: str,
        lease: float,
        stamp: Stamp | None = None,
        check: Callable[[sa.Connection], object] = lambda connection: None,
    ) -> None:
        """`check` sees the database before anything is written to it, and may refuse it."""
        super().__init__()
        self._stamp = stamp
        self._given, self._name, self._lease = _parse(url), host_name, lease
        self.epoch = 0  # of this host's lease. Until it has one, every write is refused
        self._given_up = threading.Event()
        self._lease_thread = ThreadPoolExecutor(1, "records-lease")
        self._plain = self._engine("read committed", 1)
        self._reader = self._engine("repeatable read", READERS)
        self._writer = self._engine("serializable", 1)
        try:
            with self._plain.begin() as connection:
                check(connection)
            migrations.upgrade(self._plain)
        except DamagedError:
            self.close()
            raise
        except sa.exc.DBAPIError as error:
            self.close()
            code = "database_unreachable" if _is_transient(error) else "database_unusable"
            message = f"cannot use the PostgreSQL database of TORPOR_DATABASE_URL: {_reason(error)}"
            raise SetupError(message, code=code) from None

    def _engine(self, isolation: str, size: int) -> sa.Engine:
        silence = max(2, round(self._lease / 3))
        defaults = {
            "connect_timeout": silence,
            "tcp_user_timeout": silence * 1000,
            "keepalives_idle": silence,
        }
        defaults |= {"keepalives_interval": 1}
        options: dict[str, Any] = {**defaults} | {"application_name": f"torpor {self._name}"} | self._given
        session = {
            "default_transaction_isolation": isolation,
            # A host that stalls or is cut off in a transaction must not keep its locks.
            "idle_in_transaction_session_timeout": str(max(1000, round(self._lease * 500))),
            # A serializable scan of a whole table, however small, collides with every write to it.
            "enable_seqscan": "off",
            "jit": "off",
        }

        def connect() -> psycopg.Connection[Any]:
            connection = psycopg.connect(**options)
            connection.adapters.register_dumper(str, _TextDumper)
            for setting in session.items():
                connection.execute("SELECT set_config(%s, %s, false)", setting)
            connection.commit()
            return connection

        return sa.create_engine(
            "postgresql+psycopg://", creator=connect, pool_size=size, hide_parameters=True
        )

    async def lease_transaction(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` for the lease: one attempt, unfenced, that never queues behind other transactions."""

        def run() -> T:
            try:
                with self._plain.begin() as connection:
                    return work(connection)
            except sa.exc.DBAPIError as error:
                raise _unavailable(error) from None

        return await asyncio.get_running_loop().run_in_executor(self._lease_thread, run)

    def unfenced(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """One transaction that needs no lease, for a repair. It blocks."""
        return self._writer.begin()

    def refuse_if_behind(self, connection: sa.Connection) -> None:
        """Raise if the database has lost commits of this daemon, as when a dump was put in its place."""
        if self._stamp and (position := self._stamp.position).commits and not reached(connection, position):
            raise went_back()

    def give_up(self) -> None:
        """Stop waiting out the database's outages: from now on, calls fail at once."""
        self._given_up.set()

    def _retry(self, attempt: Callable[[], T], timeout: float) -> T:
        deadline, collisions = time.monotonic() + timeout, 0
        while True:
            try:
                return attempt()
            except sa.exc.DBAPIError as error:
                if not _is_transient(error):
                    raise
                if time.monotonic() > deadline:
                    raise _unavailable(error) from None
                if getattr(error.orig, "sqlstate", None) in _COLLISIONS:
                    time.sleep(random.uniform(0, 0.002 * 2 ** min(collisions := collisions + 1, 7)))
                elif self._given_up.wait(_RECONNECT_SECONDS):
                    raise _unavailable(error) from None

    def _view(self, work: Callable[[sa.Connection], T]) -> T:
        def attempt() -> T:
            with self._reader.begin() as connection:
                return work(connection)

        return self._retry(attempt, _READ_RETRY_SECONDS)

    def _commit(self, work: Callable[[sa.Connection], T]) -> T:
        def attempt() -> T:
            mark, results = secrets.token_hex(8), []
            try:
                with self._writer.begin() as connection:
                    lease = {"host": self._name, "lease": self.epoch, "last_write": mark}
                    if self._stamp is not None:
                        self._stamp.count(connection)
                    if not connection.execute(_PASS_FENCE, lease).rowcount:
                        message = f"the fleet has given up host {self._name}; the call can go to another"
                        raise UnavailableError(message, code="daemon_stopping")
                    results.append(work(connection))
            except sa.exc.DBAPIError as error:
                in_doubt = results and getattr(error.orig, "sqlstate", None) not in _COLLISIONS
                if not (in_doubt and self._retry(last_write, float("inf")) == mark):
                    raise
            if self._stamp is not None:
                self._stamp.committed()
            return results[0]

        def last_write() -> object:
            with self._writer.begin() as connection:
                return connection.scalar(_LAST, {"host": self._name})

        return self._retry(attempt, _WRITE_RETRY_SECONDS)

    def close(self) -> None:
        self.give_up()
        super().close()
        self._lease_thread.shutdown()
        for engine in (self._plain, self._reader, self._writer):
            engine.dispose()


def _unavailable(error: sa.exc.DBAPIError) -> UnavailableError:
    return UnavailableError(
        f"the fleet's database does not answer: {_reason(error)}", code="database_unavailable"
    )

"""Idempotency keys: a repeated call has no second effect, and gets the first one's answer."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import TypeAdapter

from torpor.core.clock import Clock
from torpor.core.tasks import Tasks
from torpor.errors import ConflictError
from torpor.records.database import Records, after_commit
from torpor.records.receipts import table

T = TypeVar("T")

# An operation calls this with its answer, inside the transaction that makes its effect.
Receipt = Callable[[sa.Connection, T], None]

KEPT_SECONDS = 24 * 3600

_FIND = table.select().where(
    table.c.project_id == sa.bindparam("project"), table.c.key == sa.bindparam("key")
)
_INSERT = table.insert()


class _AnsweredElsewhereError(Exception):
    """Another host of the fleet has committed the same call first, so this transaction is undone."""


def no_receipt(connection: sa.Connection, answer: object) -> None:
    """The `Receipt` of a call without a key."""


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class IdempotencyKeys:
    def __init__(self, records: Records, clock: Clock, tasks: Tasks) -> None:
        self._records, self._clock, self._tasks = records, clock, tasks
        self._running: dict[tuple[str, str], asyncio.Event] = {}

    async def once(
        self,
        project_id: str,
        key: str | None,
        fingerprint: str,
        kind: type[T],
        work: Callable[[Receipt[T]], Awaitable[T]],
    ) -> T:
        """Do the work unless this key has done it. A call that failed leaves no receipt, and may be repeated.

        If the work does not write its receipt, this does so afterwards, and a crash between the two
        repeats the work.
        """
        if key is None:
            return await work(no_receipt)
        try:
            return await self._tasks.shielded(self._alone(project_id, key, fingerprint, kind, work))
        except _AnsweredElsewhereError:
            return await self._tasks.shielded(self._alone(project_id, key, fingerprint, kind, work))

    async def expire(self) -> float:
        old = table.delete().where(table.c.created_at < self._clock.now() - KEPT_SECONDS)
        await self._records.write(lambda connection: connection.execute(old).close())
        return self._clock.now() + 3600

    async def _alone(
        self,
        project_id: str,
        key: str,
        fingerprint: str,
        kind: Any,
        work: Callable[[Receipt[T]], Awaitable[T]],
    ) -> T:
        while first := self._running.get((project_id, key)):
            await first.wait()
        self._running[project_id, key] = asyncio.Event()
        adapter: TypeAdapter[T] = _adapter(kind)
        written = asyncio.Event()

        def receipt(connection: sa.Connection, answer: T) -> None:
            row = {"project_id": project_id, "key": key, "fingerprint": fingerprint}
            stored = adapter.dump_python(answer, mode="json")
            try:
                connection.execute(_INSERT, row | {"answer": stored, "created_at": self._clock.now()})
            except sa.exc.IntegrityError as error:
                raise _AnsweredElsewhereError from error
            after_commit(connection, written.set)

        try:
            found = await self._records.read_inline(
                lambda c: c.execute(_FIND, {"project": project_id, "key": key}).first()
            )
            if found and found.fingerprint != fingerprint:
                message = "this idempotency key was used for a different call; use a new key"
                raise ConflictError(message, code="idempotency_key_reused")
            if found:
                return adapter.validate_python(found.answer)
            answer = await work(receipt)
            if not written.is_set():
                await self._records.write(lambda connection: receipt(connection, answer))
            return answer
        finally:
            self._running.pop((project_id, key)).set()

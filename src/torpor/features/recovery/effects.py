"""Requests to the outside happen at most once: the intent is recorded before, and the response after.

A recovery puts the guest back to before it made some of them. Their rows then wait, and each answers the
first request that is like it. While the replay repeats calls that were answered, a request is also like one
that differs from it in its body alone, as by a timestamp.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hmac
import json
import secrets
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import sqlalchemy as sa

from torpor import errors, faults
from torpor.core.host import Host, coded_errors
from torpor.core.slots import Slot
from torpor.errors import ConflictError, InvalidError, LimitError, TorporError
from torpor.features.egress.requests import NEVER_SENT
from torpor.features.recovery.allowance import ROW_BYTES, Allowance
from torpor.features.recovery.bodies import INLINE_BYTES, Body
from torpor.features.recovery.journal import ENTRY_BYTES, Incarnation, Journal
from torpor.features.recovery.unrecorded import IS_MARK, UnrecordedTraffic
from torpor.network import messages, pipes
from torpor.network.messages import Forward, Request, Response, header, without
from torpor.records import approvals, journal
from torpor.records.journal import Use, effects
from torpor.records.sandboxes import SandboxRecord

T = TypeVar("T")

MAX_REQUEST_BYTES = 1 << 30
MAX_RESPONSE_BYTES = 32 << 20

_KEY = b"idempotency-key"
_MAX_KEY_BYTES = 1024
_ORPHAN_SECONDS = 120  # how long a response is still awaited for a guest that has died
_WORTH_RETRYING = (408, 409, 425, 429)


@dataclasses.dataclass(frozen=True)
class _Effect:
    id: str
    key: str | None
    is_new: bool = False
    outcome: dict[str, Any] | None = None
    body: Body = dataclasses.field(default_factory=Body)
    differs: bool = False  # it stands in for a request that is not quite the same


class Effects:
    def __init__(self, host: Host) -> None:
        self._host, self._journal = host, host.use(Journal)
        self._under_way: dict[str, asyncio.Event] = {}

    async def around(self, sandbox_id: str, request: Request, forward: Forward) -> Response:
        slot, key = self._host.slots.get(sandbox_id), header(request.headers, _KEY)
        if slot is None:  # it rests on disk, and `sb.request` is making this one
            async with self._host.slots.locked(sandbox_id) as slot:
                pass
        # No replay repeats the SDK's requests, and its own retries are joined by their receipts.
        if not slot.record.spec.recover or (request.origin == "sdk" and key is None):
            return await forward(request)
        if key is not None and len(key) > _MAX_KEY_BYTES:
            raise InvalidError("an Idempotency-Key can have 1,024 bytes at most", code="invalid_request")
        await (allowance := Allowance(self._host, slot)).load()
        with coded_errors(sandbox_id), allowance.spooling() as count:
            async with self._journal.bodies.spool() as spool:
                async for data in request.body:
                    if spool.size + len(data) > INLINE_BYTES:  # a small one stays in memory, and may repeat
                        allowance.require_room(len(data))
                    count(len(data))
                    await spool.add(data)
                    if spool.size > MAX_REQUEST_BYTES:
                        message = "a recorded request's body can be 1 GiB at most"
                        raise LimitError(message, code="body_too_large")
                body = await spool.finish(lasting=False)
                try:
                    request = dataclasses.replace(request, body=self._journal.bodies.read(body))
                    return await self._answer(slot, request, spool.digest, forward)
                finally:
                    if body.body_file:
                        await asyncio.to_thread(self._journal.bodies.remove, [body.body_file])

    async def _answer(self, slot: Slot, request: Request, digest: str, forward: Forward) -> Response:
        host, incarnation = self._host, self._journal.incarnation(slot)
        honours_keys = self._journal.settings.honours_keys(slot.record.spec, request.target)
        fresh = self._journal.row(slot.record, new_id := secrets.token_hex(16)) | {
            "host": str(request.target),
            "fingerprint": self._fingerprint(request, digest),
            "keyed": (key := header(request.headers, _KEY)) is not None,
            "key": key.decode("latin-1") if key is not None else new_id if honours_keys else None,
            "ticket": request.ticket,
            "use": Use.RESERVED if request.origin == "sdk" else Use.OPEN,
        }
        self._under_way[new_id] = asyncio.Event()
        owned, allowance, repeating = (
            new_id,
            Allowance(host, slot),
            self._journal.state(slot).repeating,
        )
        place, since = self._fingerprint(request), host.use(UnrecordedTraffic).refusing_since()
        try:
            effect = await host.records.write(lambda c: _claim(c, fresh, allowance, place, repeating, since))
            if effect.differs:
                return await self._stand_in(
                    slot, incarnation, effect, request, answered=repeating is not None
                )
            if not effect.is_new:
                self._release(new_id)
                while first := self._under_way.get(effect.id):
                    await first.wait()
                self._under_way[owned := effect.id] = asyncio.Event()
                latest = await host.records.read(lambda connection: _get(connection, owned))
                effect = latest or effect
            if effect.outcome is not None:
                return await self._recorded(incarnation, effect)
            if not effect.is_new and not (honours_keys and effect.key):
                self._settle(incarnation, effect)
                raise self._unknown(slot, request)
            faults.point("intent-recorded")
            allowance.recorded(ROW_BYTES)
            self._journal.grew(slot, ENTRY_BYTES)
            if effect.key is not None:
                keyed = [*without(request.headers, _KEY), (b"Idempotency-Key", effect.key.encode("latin-1"))]
                request = dataclasses.replace(request, headers=keyed)
            return await _outliving(incarnation, self._send(slot, incarnation, effect, request, forward))
        finally:
            self._release(owned)

    def _fingerprint(self, request: Request, *more: str) -> str:
        """A digest of its method, its URL and `more`. It is keyed, since a URL may hold a short secret."""
        text = " ".join((request.method, request.url, *more))
        return hmac.digest(self._host.operator_key, text.encode(), "sha256").hex()

    async def _stand_in(
        self, slot: Slot, incarnation: Incarnation, effect: _Effect, request: Request, *, answered: bool
    ) -> Response:
        """Unless it is part of a call that was `answered`, it may be new, and gets no other's response."""
        data = {"call": "request", "method": request.method, "host": str(request.target)}
        self._host.events.note(slot.record.project_id, slot.id, "diverged", data)
        if answered and (effect.outcome or {}).get("place") == self._fingerprint(request):
            return await self._recorded(incarnation, effect)
        self._settle(incarnation, effect)
        raise self._unknown(slot, request)

    def _release(self, effect_id: str) -> None:
        if event := self._under_way.pop(effect_id, None):
            event.set()

    def _unknown(self, slot: Slot, request: Request) -> ConflictError:
        data = {"method": request.method, "host": str(request.target)}
        self._host.events.note(slot.record.project_id, slot.id, "outcome_unknown", data)
        return ConflictError(
            f"outcome unknown: this request to {request.target} was cut off before its response was "
            "recorded, and is not sent twice; check whether the server acted on it",
            code="outcome_unknown",
        )

    async def _recorded(self, incarnation: Incarnation, effect: _Effect) -> Response:
        assert effect.outcome is not None
        if "error" in effect.outcome:
            self._settle(incarnation, effect)
            raise errors.from_json(effect.outcome["error"])
        await self._journal.bodies.check(effect.body)
        headers = [
            (name.encode("latin-1"), text.encode("latin-1")) for name, text in effect.outcome["headers"]
        ]
        body = self._delivered(incarnation, effect, self._journal.bodies.read(effect.body))
        return Response(effect.outcome["status"], effect.outcome["reason"].encode("latin-1"), headers, body)

    async def _send(
        self, slot: Slot, incarnation: Incarnation, effect: _Effect, request: Request, forward: Forward
    ) -> Response:
        try:
            response = await forward(request)
        except BaseException as error:
            if isinstance(error, TorporError) and error.code in NEVER_SENT:
                if effect.is_new:
                    this = effects.c.id == effect.id
                    await self._host.records.write(lambda c: journal.delete(c, effects, this))
            elif isinstance(error, TorporError) and effect.key is None:
                await self._record(slot, effect, {"error": error.to_json()}, Body())
            self._settle(incarnation, effect)
            raise
        faults.point("request-sent")
        if response.upgraded is not None:
            self._settle(incarnation, effect)
            return response
        body = self._recording(slot, effect, response, self._fingerprint(request))
        length = header(response.headers, b"content-length") or b""
        if request.origin == "proxy" and not (length.isdigit() and int(length) <= 1 << 20):
            return dataclasses.replace(response, body=self._delivered(incarnation, effect, body))
        # Whole before the guest sees any of it, so that whatever it has acted on can be replayed.
        content = await messages.read(body, MAX_RESPONSE_BYTES)
        return dataclasses.replace(
            response, body=self._delivered(incarnation, effect, messages.once(content))
        )

    async def _recording(
        self, slot: Slot, effect: _Effect, response: Response, place: str
    ) -> AsyncIterator[bytes]:
        await (allowance := Allowance(self._host, slot)).load()
        with allowance.spooling() as count:
            async with self._journal.bodies.spool() as spool:
                size, fits = 0, True
                async for data in response.body:
                    size += len(data)
                    if (
                        fits := fits
                        and size <= MAX_RESPONSE_BYTES
                        and allowance.has_room_for_response(len(data))
                    ):
                        count(len(data))
                        await spool.add(data)
                    yield data
                if fits:
                    headers = [
                        [name.decode("latin-1"), text.decode("latin-1")] for name, text in response.headers
                    ]
                    head = {"status": response.status, "reason": response.reason.decode("latin-1")}
                    body = await self._journal.share(slot, await spool.finish())
                    await self._record(slot, effect, head | {"headers": headers, "place": place}, body)
                    self._journal.grew(slot, size)
                    allowance.recorded(size)
                else:
                    await self._host.use(UnrecordedTraffic).mark_loss(slot)

    async def _record(self, slot: Slot, effect: _Effect, outcome: dict[str, Any], body: Body) -> None:
        query = effects.update().where(effects.c.id == effect.id)
        await self._host.records.write(lambda c: c.execute(query, {"outcome": outcome, **vars(body)}).close())
        faults.point("response-recorded")
        Allowance(self._host, slot).recorded(len(json.dumps(outcome)))
        if effect.is_new:
            self._journal.state(slot).progressed()

    async def _delivered(
        self, incarnation: Incarnation, effect: _Effect, body: AsyncIterator[bytes]
    ) -> AsyncIterator[bytes]:
        try:
            async for data in body:
                yield data
        finally:
            self._settle(incarnation, effect)

    def _settle(self, incarnation: Incarnation, effect: _Effect) -> None:
        """A connection's request is over for the guest. One with a ticket is over when the agent says so."""
        if not incarnation.is_over:
            self._settle_where(effects.c.id == effect.id, effects.c.ticket.is_(None))

    def settle_ticket(self, record: SandboxRecord, ticket: str) -> None:
        if record.spec.recover:
            self._settle_where(effects.c.sandbox_id == record.id, effects.c.ticket == ticket)

    def _settle_where(self, *conditions: sa.ColumnElement[bool]) -> None:
        query = effects.update().where(effects.c.use == Use.OPEN, *conditions).values(use=Use.SETTLED)
        self._host.records.write_later(lambda connection: connection.execute(query).close())


def under_key(request: Request, key: str) -> Request:
    """With this `Idempotency-Key`, unless it has its own."""
    if header(request.headers, _KEY) is not None:
        return request
    return dataclasses.replace(request, headers=[*request.headers, (b"Idempotency-Key", key.encode())])


async def _outliving(incarnation: Incarnation, work: Awaitable[T]) -> T:
    """A guest's death cancels its requests. But the response is worth having: the replay will ask for it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (_ORPHAN_SECONDS if incarnation.is_over else 0)
        while not task.done() and (left := deadline - loop.time()) > 0:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=left)
        await pipes.stop(task)
        raise


def _effect(row: sa.Row[Any]) -> _Effect:
    journal.require_readable(row.version)
    return _Effect(row.id, row.key, False, row.outcome, Body(row.body, row.body_file))


def _get(connection: sa.Connection, effect_id: str) -> _Effect | None:
    row = connection.execute(effects.select().where(effects.c.id == effect_id)).first()
    return _effect(row) if row else None


def _claim(
    connection: sa.Connection,
    fresh: dict[str, Any],
    allowance: Allowance,
    place: str,
    repeating: tuple[float, float] | None,
    since: float,
) -> _Effect:
    """The row of the earlier request that this one repeats, or else a new row.

    `place` is a digest of its method and URL, and `repeating` is the `Book`'s. Lost requests from before
    `since` are too old to be repeated now.
    """

    def first(*conditions: sa.ColumnElement[bool], newest: bool = False) -> sa.Row[Any] | None:
        order = effects.c.number.desc() if newest else effects.c.number
        query = effects.select().where(effects.c.sandbox_id == fresh["sandbox_id"], *conditions)
        return connection.execute(query.order_by(order).limit(1)).first()

    alike, waiting = effects.c.fingerprint == fresh["fingerprint"], effects.c.use == Use.WAITING
    row = first(effects.c.ticket == fresh["ticket"], alike) if fresh["ticket"] else None
    same_key = effects.c.key == fresh["key"], effects.c.host == fresh["host"]
    if row is None and fresh["keyed"] and (latest := first(*same_key, newest=True)):
        if latest.fingerprint != fresh["fingerprint"]:
            message = "this Idempotency-Key was used with another method, URL or body; use a new key"
            raise ConflictError(message, code="idempotency_key_reused")
        status = (latest.outcome or {}).get("status", 0)
        row = first(*same_key, waiting) or (None if status >= 500 or status in _WORTH_RETRYING else latest)
    elif row is None and fresh["use"] is Use.OPEN:  # a program that draws its keys at random draws others now
        row = first(alike, waiting)
    if differs := row is None and fresh["use"] is Use.OPEN:
        lost = waiting, ~IS_MARK, effects.c.host == fresh["host"]
        if repeating:
            near = *lost, effects.c.at.between(*repeating)
            row = first(*near, effects.c.outcome["place"].as_string() == place) or first(*near)
        elif first(*lost, effects.c.at > since):
            yes_at = approvals.unbound_yes_at(connection, fresh["sandbox_id"])
            row = None if yes_at is None else first(*lost, effects.c.at > max(since, yes_at))
    if row is None:
        allowance.require_room(ROW_BYTES)
        connection.execute(effects.insert(), fresh)
        return _Effect(fresh["id"], fresh["key"], is_new=True)
    if row.use == Use.WAITING and fresh["use"] is Use.OPEN:
        claim = {"use": Use.OPEN, "ticket": fresh["ticket"]}
        connection.execute(effects.update().where(effects.c.number == row.number), claim)
    return dataclasses.replace(_effect(row), differs=differs)


def rewind(connection: sa.Connection, sandbox_id: str) -> None:
    made = effects.c.sandbox_id == sandbox_id, effects.c.use != Use.RESERVED
    connection.execute(effects.update().where(*made), {"use": Use.WAITING})

"""Sends each outbound request at most once: the intent is recorded before it, and the response after.

`matching` finds the earlier request that one repeats, and `responses` records and replays the answers.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hmac
import secrets
from collections.abc import Awaitable
from typing import TypeVar

from torpor import faults
from torpor.core.host import Host, coded_errors
from torpor.core.slots import Slot
from torpor.errors import ConflictError, InvalidError, LimitError, TorporError
from torpor.features.egress.requests import NEVER_SENT
from torpor.features.recovery import matching
from torpor.features.recovery.allowance import ROW_BYTES, Allowance
from torpor.features.recovery.bodies import INLINE_BYTES, StoredBody
from torpor.features.recovery.journal import ENTRY_BYTES, Incarnation, Journal
from torpor.features.recovery.matching import Effect
from torpor.features.recovery.responses import MAX_RESPONSE_BYTES, Responses
from torpor.features.recovery.unrecorded import UnrecordedTraffic
from torpor.network import messages, pipes
from torpor.network.messages import Forward, Request, Response, header, without
from torpor.records import journal
from torpor.records.journal import EffectState, effects

T = TypeVar("T")

MAX_REQUEST_BYTES = 1 << 30

_KEY = b"idempotency-key"
_MAX_KEY_BYTES = 1024
_ORPHAN_SECONDS = 120  # how long a response is still awaited for a guest that has died


class Effects:
    def __init__(self, host: Host, responses: Responses) -> None:
        self._host, self._journal, self._responses = host, host.use(Journal), responses
        self._under_way: dict[str, asyncio.Event] = {}

    async def around(self, sandbox_id: str, request: Request, forward: Forward) -> Response:
        """Forward a request and record its response, or answer it from the record if it is a repeat."""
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
            "use": EffectState.RESERVED if request.origin == "sdk" else EffectState.OPEN,
        }
        self._under_way[new_id] = asyncio.Event()
        owned, allowance = new_id, Allowance(host, slot)
        repeating = self._journal.state(slot).repeating
        place, since = self._fingerprint(request), host.use(UnrecordedTraffic).refusing_since()
        try:
            effect = await host.records.write(
                lambda c: matching.claim(c, fresh, allowance, place, repeating, since)
            )
            if effect.differs:
                return await self._stand_in(
                    slot, incarnation, effect, request, answered=repeating is not None
                )
            if not effect.is_new:
                self._release(new_id)
                while first := self._under_way.get(effect.id):
                    await first.wait()
                self._under_way[owned := effect.id] = asyncio.Event()
                latest = await host.records.read(lambda connection: matching.get(connection, owned))
                effect = latest or effect
            if effect.outcome is not None:
                return await self._responses.replay(incarnation, effect)
            if not effect.is_new and not (honours_keys and effect.key):
                self._responses.settle(incarnation, effect)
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
        self, slot: Slot, incarnation: Incarnation, effect: Effect, request: Request, *, answered: bool
    ) -> Response:
        """Answer a request that resembles a lost one, but differs from it.

        Only as part of a call that was `answered` does it get that one's response. Otherwise it may be new,
        so its outcome is reported as unknown.
        """
        data = {"call": "request", "method": request.method, "host": str(request.target)}
        self._host.events.note(slot.record.project_id, slot.id, "diverged", data)
        if answered and (effect.outcome or {}).get("place") == self._fingerprint(request):
            return await self._responses.replay(incarnation, effect)
        self._responses.settle(incarnation, effect)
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

    async def _send(
        self, slot: Slot, incarnation: Incarnation, effect: Effect, request: Request, forward: Forward
    ) -> Response:
        try:
            response = await forward(request)
        except BaseException as error:
            if isinstance(error, TorporError) and error.code in NEVER_SENT:
                if effect.is_new:
                    this = effects.c.id == effect.id
                    await self._host.records.write(lambda c: journal.delete(c, effects, this))
            elif isinstance(error, TorporError) and effect.key is None:
                await self._responses.record(slot, effect, {"error": error.to_json()}, StoredBody())
            self._responses.settle(incarnation, effect)
            raise
        faults.point("request-sent")
        if response.upgraded is not None:
            self._responses.settle(incarnation, effect)
            return response
        body = self._responses.recording(slot, effect, response, self._fingerprint(request))
        length = header(response.headers, b"content-length") or b""
        if request.origin == "proxy" and not (length.isdigit() and int(length) <= 1 << 20):
            return dataclasses.replace(response, body=self._responses.delivering(incarnation, effect, body))
        # Whole before the guest sees any of it, so that whatever it has acted on can be replayed.
        content = await messages.read(body, MAX_RESPONSE_BYTES)
        return dataclasses.replace(
            response, body=self._responses.delivering(incarnation, effect, messages.once(content))
        )


def under_key(request: Request, key: str) -> Request:
    """Give the request this `Idempotency-Key`, unless it has its own."""
    if header(request.headers, _KEY) is not None:
        return request
    return dataclasses.replace(request, headers=[*request.headers, (b"Idempotency-Key", key.encode())])


async def _outliving(incarnation: Incarnation, work: Awaitable[T]) -> T:
    """Await `work`, and let it go on for a while if the guest's death cancels the caller.

    The response is still worth recording, since the replay will ask for it.
    """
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

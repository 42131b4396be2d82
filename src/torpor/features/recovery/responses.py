"""Records the responses to outbound requests, and gives them again to a guest that repeats a request."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa

from torpor import errors, faults
from torpor.core.host import Host
from torpor.core.slots import Slot
from torpor.features.recovery.allowance import Allowance
from torpor.features.recovery.bodies import StoredBody
from torpor.features.recovery.journal import Incarnation, Journal
from torpor.features.recovery.matching import Effect
from torpor.features.recovery.unrecorded import UnrecordedTraffic
from torpor.network.messages import Response
from torpor.records.journal import EffectState, effects
from torpor.records.sandboxes import SandboxRecord

MAX_RESPONSE_BYTES = 32 << 20


class Responses:
    def __init__(self, host: Host) -> None:
        self._host, self._journal = host, host.use(Journal)

    async def replay(self, incarnation: Incarnation, effect: Effect) -> Response:
        """Return the recorded response, or raise the recorded error."""
        assert effect.outcome is not None
        if "error" in effect.outcome:
            self.settle(incarnation, effect)
            raise errors.from_json(effect.outcome["error"])
        await self._journal.bodies.check(effect.body)
        headers = [
            (name.encode("latin-1"), text.encode("latin-1")) for name, text in effect.outcome["headers"]
        ]
        body = self.delivering(incarnation, effect, self._journal.bodies.read(effect.body))
        return Response(effect.outcome["status"], effect.outcome["reason"].encode("latin-1"), headers, body)

    async def recording(
        self, slot: Slot, effect: Effect, response: Response, place: str
    ) -> AsyncIterator[bytes]:
        """Pass the body through, and record the response once it has ended, if it fits the allowance."""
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
                    await self.record(slot, effect, head | {"headers": headers, "place": place}, body)
                    self._journal.grew(slot, size)
                    allowance.recorded(size)
                else:
                    await self._host.use(UnrecordedTraffic).mark_loss(slot)

    async def record(self, slot: Slot, effect: Effect, outcome: dict[str, Any], body: StoredBody) -> None:
        query = effects.update().where(effects.c.id == effect.id)
        await self._host.records.write(lambda c: c.execute(query, {"outcome": outcome, **vars(body)}).close())
        faults.point("response-recorded")
        Allowance(self._host, slot).recorded(len(json.dumps(outcome)))
        if effect.is_new:
            self._journal.state(slot).progressed()

    async def delivering(
        self, incarnation: Incarnation, effect: Effect, body: AsyncIterator[bytes]
    ) -> AsyncIterator[bytes]:
        """Pass the body through to the guest, and then settle the request."""
        try:
            async for data in body:
                yield data
        finally:
            self.settle(incarnation, effect)

    def settle(self, incarnation: Incarnation, effect: Effect) -> None:
        """Mark a request as over for the guest. One with a ticket waits for `settle_ticket`."""
        if not incarnation.is_over:
            self._settle_where(effects.c.id == effect.id, effects.c.ticket.is_(None))

    def settle_ticket(self, record: SandboxRecord, ticket: str) -> None:
        """Settle a `torpor request`, once the guest agent has confirmed that it has the reply."""
        if record.spec.recover:
            self._settle_where(effects.c.sandbox_id == record.id, effects.c.ticket == ticket)

    def _settle_where(self, *conditions: sa.ColumnElement[bool]) -> None:
        query = (
            effects.update()
            .where(effects.c.use == EffectState.OPEN, *conditions)
            .values(use=EffectState.SETTLED)
        )
        self._host.records.write_later(lambda connection: connection.execute(query).close())

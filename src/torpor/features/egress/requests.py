"""Requests that the daemon makes for a sandbox, which can sleep until the reply has come."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from torpor.channel import Stream
from torpor.core import moves
from torpor.core.feature import Feature
from torpor.core.host import Host, coded_errors, operation
from torpor.core.lifecycle import resting
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.moves import Move
from torpor.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    LimitError,
    TorporError,
    UnavailableError,
)
from torpor.features.egress.feature import Egress
from torpor.network import messages
from torpor.network.messages import Request
from torpor.network.outbound import Outbound
from torpor.network.pipes import stop
from torpor.records import events, receipts, sandboxes
from torpor.records.sandboxes import SandboxRecord, State

MAX_BODY_BYTES = 32 << 20
MAX_METHOD, MAX_URL, MAX_HEADERS = 32, 32768, 256
MAX_AT_ONCE = 32  # for each sandbox
DEFAULT_SECONDS, MAX_SECONDS = 3600.0, 7 * 86400.0
_GUEST_BUDGET = 128 << 20  # of the bodies that one guest has the daemon hold
_GRACE_SECONDS = 0.1  # a reply or a refusal that comes sooner is not worth a checkpoint
_WHY = "request"
NEVER_SENT = (
    *("egress_denied", "too_many_requests", "too_many_connections", "secret_unreadable", "journal_full"),
    *("upstream_unknown", "upstream_unreachable", "upstream_untrusted"),
)


@dataclass(frozen=True)
class Reply:
    status: int
    reason: str
    headers: list[tuple[str, str]]  # in Latin-1, which keeps every byte
    content: bytes


class OutboundRequests(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._open: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self.on_delivered: list[Callable[[SandboxRecord, str], None]] = []  # the guest has a ticket's reply

    async def start(self) -> None:
        self.host.guest_methods["request"] = self._for_guest

    async def started(self) -> None:
        await self._wake_waiters(self.host.cluster.owns())

    async def arrived(self, record: SandboxRecord) -> None:
        if record.wake_at is not None:
            await self._wake_waiters(sandboxes.table.c.id == record.id)

    async def _wake_waiters(self, among: sa.ColumnElement[bool]) -> None:
        """Wake the sandboxes that sleep for a request of a former daemon, whose reply will never come."""
        for sandbox_id in await self.host.records.read(lambda c: _asleep_for_a_request(c, among)):
            self.host.tasks.spawn(resting.wake(self.host, sandbox_id, "request_lost"))

    @contextlib.asynccontextmanager
    async def at_most_once(self, project_id: str, key: str | None, request: Request) -> AsyncIterator[None]:
        """Refuse a repeated key if the first request may have been sent.

        A receipt is written only after the reply, so a mark before the block covers a crash or a failure.
        """
        if key is None or request.method in ("GET", "HEAD", "OPTIONS"):
            yield
            return
        row = {"project_id": project_id, "key": f"request\n{key}"}  # no caller's key has a line break
        this = [receipts.table.c[name] == value for name, value in row.items()]

        def mark(connection: sa.Connection) -> None:
            if connection.execute(receipts.table.select().where(*this)).first():
                message = "a request with this key was cut off, and the server may have acted on it"
                raise ConflictError(f"{message}; check that, then use a new key", code="outcome_unknown")
            filler = {"fingerprint": "", "answer": {}, "created_at": self.host.clock.now()}
            connection.execute(receipts.table.insert(), row | filler)

        await self.host.records.write(mark)
        try:
            yield
        except TorporError as error:
            if error.code in NEVER_SENT or error.code in [f"sandbox_{state}" for state in State]:
                await self.host.records.write(
                    lambda c: c.execute(receipts.table.delete().where(*this)).close()
                )
            raise

    async def send(
        self, sandbox_id: str, request: Request, *, blocking: bool, timeout: float = DEFAULT_SECONDS
    ) -> Reply:
        """Make a request under the sandbox's rules and with its secrets.

        If `blocking`, the sandbox sleeps while it waits, and is awake again on return.
        """
        with coded_errors(sandbox_id), contextlib.ExitStack() as stack:
            stack.enter_context(_counted(self._open, sandbox_id, 1, MAX_AT_ONCE))
            slot = stack.enter_context(self.host.slots.pinned(sandbox_id))
            async with self.host.slots.locked(sandbox_id):
                moves.require(slot.record, Move.USE)
                outbound = stack.enter_context(self.host.use(Egress).using(slot.record))
            exchange = asyncio.create_task(_exchange(outbound, request, timeout))
            try:
                await asyncio.wait([exchange], timeout=_GRACE_SECONDS if blocking else None)
                if not exchange.done():
                    with contextlib.suppress(TorporError):  # the request matters more than the sleep
                        await _sleep(self.host, sandbox_id, timeout)
                return await exchange
            except ForbiddenError:
                if slot.record.state is State.TERMINATED:  # which cuts its connections as a new rule would
                    raise moves.refusal(slot.record, Move.USE) from None
                raise
            finally:
                try:
                    if blocking or request.origin == "guest":
                        await resting.wake(self.host, sandbox_id, "reply")
                finally:
                    await stop(exchange)

    async def _for_guest(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        """Serve `torpor request`.

        The body arrives as bytes, and the reply goes as a message and then bytes.
        """
        match stream.params:
            case {
                "method": str(method),
                "url": str(url),
                "headers": list(headers),
                "size": int(size),
                "blocking": bool(blocking),
                "timeout": int(timeout) | float(timeout),
            } if size >= 0 and 0 < timeout <= MAX_SECONDS and all(map(_is_header, headers)):
                pass
            case _:
                raise InvalidError("a request takes a method, a URL, headers and a timeout of up to 7 days")
        if len(method) > MAX_METHOD or len(url) > MAX_URL or len(headers) > MAX_HEADERS:
            raise InvalidError(
                f"a request can have {MAX_HEADERS} headers, a method of {MAX_METHOD} characters and a URL of "
                f"{MAX_URL:,} at most"
            )
        if size > MAX_BODY_BYTES:
            raise LimitError(f"a body can be {MAX_BODY_BYTES >> 20} MiB at most", code="body_too_large")
        with _counted(self._held, record.id, size, _GUEST_BUDGET):
            request = Request.to(method, url, headers, await stream.receive_exactly(size))
            ticket = stream.params.get("ticket")
            ticket = ticket if isinstance(ticket, str) and re.fullmatch("[0-9a-f]{32}", ticket) else None
            request = dataclasses.replace(request, origin="guest", ticket=ticket)
            reply = await self.send(record.id, request, blocking=blocking, timeout=timeout)
        with _counted(self._held, record.id, len(reply.content), _GUEST_BUDGET):
            await stream.send_message(
                {"status": reply.status, "reason": reply.reason, "headers": reply.headers}
            )
            await stream.send(reply.content)
            stream.end()
            await stream.receive()  # its end: a paused sandbox's channel is kept only while a stream is open
        for tell in self.on_delivered if ticket else ():
            tell(record, str(ticket))
        return {}


def _is_header(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(part, str) for part in pair)


@contextlib.contextmanager
def _counted(counts: Counter[str], sandbox_id: str, amount: int, limit: int) -> Iterator[None]:
    if counts[sandbox_id] + amount > limit:
        raise UnavailableError(
            f"a sandbox can have {MAX_AT_ONCE} requests, and {_GUEST_BUDGET >> 20} MiB of their bodies, "
            "under way at once; wait for one to end",
            code="too_many_requests",
        )
    counts[sandbox_id] += amount
    try:
        yield
    finally:
        counts[sandbox_id] -= amount
        if not counts[sandbox_id]:
            del counts[sandbox_id]


async def _exchange(outbound: Outbound, request: Request, timeout: float) -> Reply:
    try:
        async with asyncio.timeout(timeout), outbound.request(request) as response:
            content = await messages.read(response.body, MAX_BODY_BYTES)
    except TimeoutError:
        message = f"{request.target} did not reply within {timeout:g} s; it may have acted on the request"
        raise UnavailableError(message, code="request_timeout", retryable=False) from None
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.headers]
    return Reply(response.status, response.reason.decode("latin-1"), headers, content)


@operation
async def _sleep(host: Host, sandbox_id: str, timeout: float) -> None:
    async with locked_for(host, sandbox_id, Move.SLEEP) as slot:
        if slot.record.state is State.RUNNING:
            latest = host.clock.now() + timeout + 1
            await resting.rest(host, slot, State.SLEEPING, wait=False, wake_at=latest, data={"why": _WHY})


def _asleep_for_a_request(connection: sa.Connection, among: sa.ColumnElement[bool]) -> list[str]:
    rows, trail = sandboxes.table.c, events.table.c
    last_sleep = (
        sa.select(trail.data)
        .where(trail.sandbox_id == rows.id, trail.kind == "slept")
        .order_by(trail.id.desc())
        .limit(1)
        .scalar_subquery()
    )
    query = sa.select(rows.id, last_sleep).where(rows.state == State.SLEEPING, rows.wake_at.is_not(None))
    return [
        sandbox_id
        for sandbox_id, data in connection.execute(query.where(among))
        if data and data.get("why") == _WHY
    ]

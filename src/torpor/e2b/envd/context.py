"""The context of one request to envd or the code interpreter, and helpers for its paths."""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request

from torpor.core import moves
from torpor.core.host import Host
from torpor.core.moves import Move
from torpor.e2b import views
from torpor.e2b.state import E2bState
from torpor.errors import ConflictError, UnauthorizedError, WaitTimeoutError
from torpor.network.pipes import stop
from torpor.records.sandboxes import SandboxRecord, State

T = TypeVar("T")


@dataclass(frozen=True)
class RequestContext:
    host: Host
    e2b_state: E2bState
    record: SandboxRecord
    request: Request

    @property
    def user(self) -> str | None:
        scheme, _, login = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.request.query_params.get("username") or None
        try:
            return base64.b64decode(login).decode().partition(":")[0] or None
        except ValueError:
            raise UnauthorizedError("the user's name is not base64 of UTF-8") from None

    def path(self, given: str) -> str:
        """Translate E2B's path: a relative one starts at the home, and an empty one is the working folder."""
        if not given:
            return views.working_folder(self.record) or "."
        return given if given.startswith(("/", "~/")) or given == "~" else f"~/{given}"

    def seconds(self, header: str, unit: float = 1) -> float | None:
        text = self.request.headers.get(header, "")
        return int(text) * unit or None if text.isascii() and text.isdigit() and len(text) <= 10 else None

    async def following(
        self, items: AsyncGenerator[T, None], *, timeout: float | None = None, quiet: float | None = None
    ) -> AsyncGenerator[T | None, None]:
        """Yield the items, and None after each `quiet` seconds without one.

        As in E2B, a pause ends the stream.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (timeout or float("inf"))
        pausing = asyncio.ensure_future(self._until_paused())
        coming: asyncio.Future[T | None] = asyncio.ensure_future(anext(items, None))
        try:
            while True:
                wait = min(deadline - loop.time(), quiet or 3600)
                either: list[asyncio.Future[Any]] = [coming, pausing]
                await asyncio.wait(either, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
                if loop.time() >= deadline:
                    raise WaitTimeoutError("the timeout ran out; pass a longer one, or 0 for none")
                if coming.done():
                    if (item := coming.result()) is None:
                        return
                    yield item
                    coming = asyncio.ensure_future(anext(items, None))
                elif pausing.done():
                    raise pausing.result()
                elif quiet:
                    yield None
        finally:
            await stop(coming, pausing)
            await items.aclose()

    async def _until_paused(self) -> ConflictError:
        with self.host.slots.pinned(self.record.id) as slot:
            while True:
                await slot.next_change().wait()
                if (record := slot.record).changed_at == self.record.changed_at:
                    continue  # such as the rest that this call is about to end
                if record.state is State.PAUSED:
                    return moves.refusal(record, Move.USE)
                if record.state is State.SLEEPING and views.resumes_itself(record):
                    return ConflictError("it was paused", code="sandbox_paused", sandbox_id=record.id)


def valid_unicode(text: str) -> str:
    """Replace lone surrogates. Protobuf takes only valid Unicode, and a file's name need not be."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)

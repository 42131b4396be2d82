"""Ends an agent's open calls, streams and terminals when their sandbox is widened past its ceiling."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from torpor.core import permissions, principal
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.errors import ForbiddenError, TorporError
from torpor.records.sandboxes import SandboxRecord


@dataclass(eq=False)
class _Request:
    limit: asyncio.Timeout
    admitted: dict[str, Principal] = field(default_factory=dict)
    refusal: ForbiddenError | None = None


class AgentCalls(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._open: set[_Request] = set()

    @contextlib.asynccontextmanager
    async def request(self, on_refusal: Callable[[TorporError], None]) -> AsyncIterator[None]:
        """Cancel the block when a sandbox that an agent has looked up in it becomes closed to that agent."""
        self._open.add(request := _Request(asyncio.timeout(None)))
        token = permissions.admitted.set(request.admitted)
        try:
            async with request.limit:
                yield
        except TimeoutError:
            if request.refusal is None:
                raise
            on_refusal(request.refusal)
        finally:
            permissions.admitted.reset(token)
            self._open.remove(request)

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if before is not None and before.spec != after.spec:
            for request in self._open:
                if after.id in request.admitted:
                    self.host.tasks.spawn(self._check_again(request, after))

    async def _check_again(self, request: _Request, record: SandboxRecord) -> None:
        principal.current.set(request.admitted[record.id])
        try:
            await permissions.require_usable(self.host.records, record)
        except ForbiddenError as error:
            if request in self._open and request.refusal is None:
                request.refusal = error
                request.limit.reschedule(0)

"""Cancels open calls, streams and terminals whose caller loses the right to make them.

That happens when the caller's key expires or is revoked, which `Keys` reports, and when a sandbox that an
agent is using is widened past the agent's ceiling, which is checked here.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field

from torpor.core import permissions, principal
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.errors import ForbiddenError, TorporError, UnauthorizedError
from torpor.records.sandboxes import SandboxRecord


@dataclass(eq=False)
class _Request:
    timeout: asyncio.Timeout
    key_id: str | None = None
    admitted: dict[str, Principal] = field(default_factory=dict)  # see `permissions.admitted`
    error: TorporError | None = None  # why it is cancelled when the timeout expires


_current: ContextVar[_Request | None] = ContextVar("open_request", default=None)


def _key_ended() -> UnauthorizedError:
    return UnauthorizedError("the API key expired or was revoked during the call")


class OpenRequests(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._open: set[_Request] = set()

    @contextlib.asynccontextmanager
    async def track(self, on_cancel: Callable[[TorporError], None]) -> AsyncIterator[None]:
        """Run the block as one request. If that is cancelled, the block ends and `on_cancel` is told why."""
        self._open.add(request := _Request(asyncio.timeout(None)))
        own, admitted = _current.set(request), permissions.admitted.set(request.admitted)
        try:
            async with request.timeout:
                yield
        except TimeoutError:
            if request.error is None or not request.timeout.expired():
                raise
            on_cancel(request.error)
        finally:
            permissions.admitted.reset(admitted)
            _current.reset(own)
            self._open.remove(request)

    def bind_key(self, key_id: str, seconds_left: float | None) -> None:
        """Tie the current request, if there is one, to the key that it has presented."""
        if (request := _current.get()) is not None:
            request.key_id = key_id
            if seconds_left is not None:
                self._cancel(request, _key_ended(), after=seconds_left)

    def keys_in_use(self) -> set[str]:
        return {request.key_id for request in self._open if request.key_id is not None}

    def cancel_for_keys(self, key_ids: Collection[str]) -> None:
        """Cancel the requests of these keys. The current one is spared, so that a key can revoke itself."""
        for request in self._open:
            if request.key_id in key_ids and request is not _current.get():
                self._cancel(request, _key_ended())

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        if before is not None and before.spec != after.spec:
            for request in self._open:
                if after.id in request.admitted:
                    self.host.tasks.spawn(self._check_ceiling(request, after))

    async def _check_ceiling(self, request: _Request, record: SandboxRecord) -> None:
        principal.current.set(request.admitted[record.id])
        try:
            await permissions.require_usable(self.host.records, record)
        except ForbiddenError as error:
            self._cancel(request, error)

    def _cancel(self, request: _Request, error: TorporError, after: float = 0) -> None:
        """Cancel a request in `after` seconds, unless it has ended or is to be cancelled sooner."""
        when, planned = asyncio.get_running_loop().time() + after, request.timeout.when()
        if request in self._open and not request.timeout.expired() and (planned is None or when < planned):
            request.error = error
            request.timeout.reschedule(when)

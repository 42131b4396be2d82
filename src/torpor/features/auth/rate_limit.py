"""The rate limit: how many calls a second each key may make, and each address that has no valid key."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.errors import RateLimitError
from torpor.settings import Section

BURST_SECONDS = 10  # a caller that has been quiet may make this many seconds' calls at once
HOLD_SECONDS = 10
_MAX_CALLERS = 20_000


def _off_is_zero(value: object) -> object:
    return 0 if str(value).strip().lower() == "off" else value


class RateLimitSettings(Section):
    rate_limit: Annotated[int, BeforeValidator(_off_is_zero)] = Field(default=200, ge=0, le=1_000_000)


class Buckets:
    """A token bucket for each caller, kept as the time at which it will be full again."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def take(self, caller: str, now: float, max_wait: float = 0) -> float:
        """Return the seconds until the caller's turn, and use that turn up if it comes within `max_wait`."""
        full_at = max(self._full_at.get(caller, now), now) + 1 / self._rate
        wait = max(0, round(full_at - BURST_SECONDS - now, 6))
        if wait <= max_wait:
            self._full_at[caller] = full_at
            self._full_at.move_to_end(caller)
            if len(self._full_at) > _MAX_CALLERS:
                self._full_at.popitem(last=False)
        return wait


@dataclass
class _Request:
    address: str
    held: bool
    local: bool  # it came over the owner's socket
    due: bool  # it has yet to be counted


_request: ContextVar[_Request | None] = ContextVar("rate_limited_request", default=None)


class RateLimit(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._rate = RateLimitSettings.load().rate_limit
        self._keys, self._addresses = Buckets(self._rate), Buckets(self._rate)

    @contextlib.contextmanager
    def request(self, address: str, *, held: bool, local: bool) -> Iterator[None]:
        """Run the block as one request, which `count` counts once.

        A `held` request waits for its turn if that is near, and is not refused.
        """
        token = _request.set(request := _Request(address, held, local, due=self._rate > 0))
        try:
            yield
        finally:
            request.due = False  # the tasks that it began have a copy of the context
            _request.reset(token)

    async def count(self, key_id: str | None) -> None:
        """Count the present request against its key, or without a valid one against its address.

        The two are apart, so that strangers cannot use up the turns of those who come through the same proxy.
        A key counts on the owner's socket too, since `torpor mcp --listen` passes its callers on there.
        """
        if (request := _request.get()) is None or not request.due or (request.local and key_id is None):
            return
        request.due, max_wait = False, HOLD_SECONDS if request.held and key_id else 0
        buckets = self._keys if key_id else self._addresses
        wait = buckets.take(key_id or request.address, self.host.clock.steady(), max_wait)
        if wait > max_wait:
            who = "this key has made" if key_id else "with no valid key, this address has made"
            raise RateLimitError(
                f"{who} more than {self._rate} calls a second, and this one was not carried out; try again "
                "shortly, or have the operator raise TORPOR_RATE_LIMIT",
                retry_after=math.ceil(wait),
            )
        if wait:
            await asyncio.sleep(wait)

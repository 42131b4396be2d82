"""Meeting what has fallen due: a task for each sandbox, so that a slow or failing one holds up no other."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from torpor.core.host import Host
from torpor.core.tasks import Job
from torpor.errors import TorporError

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 10, 300
_RETRIES_AT_ONCE = 4
_CHEAP_REFUSALS = ("quota_exceeded", "host_full", "no_capacity", "daemon_stopping")  # no guest is started

log = logging.getLogger(__name__)


class DueRunner:
    """`poll` calls `begin` for those that are due, and returns when the next is. `run` does the work.

    A meeting that has begun takes a place, which `poll` may ration, until it ends, fails or has had `turn`
    seconds. One that fails is tried again later, in places that only retries use.
    """

    def __init__(
        self,
        host: Host,
        what: str,
        poll: Callable[[], Awaitable[float | None]],
        run: Callable[[Host, str], Awaitable[None]],
        turn: float = 30,
    ) -> None:
        self._host, self._what, self._poll, self._work = host, what, poll, run
        self._job: Job | None = None
        self._turn = turn
        self._retries = asyncio.Semaphore(_RETRIES_AT_ONCE)
        self._changes: dict[str, asyncio.Event] = {}  # of those that wait to be tried again
        self.busy: set[str] = set()
        self.places_taken = 0

    def start(self) -> None:
        self._job = self._host.tasks.job(self._poll)

    def poll_by(self, moment: float = 0) -> None:
        if self._job is not None:
            self._job.run_by(moment)

    def changed(self, sandbox_id: str) -> None:
        """Its record has been written, so what failed for it need not wait any longer."""
        if change := self._changes.get(sandbox_id):
            change.set()

    def begin(self, sandbox_id: str) -> None:
        self.busy.add(sandbox_id)
        self.places_taken += 1
        self._host.tasks.spawn(self._run(sandbox_id))

    async def _run(self, sandbox_id: str) -> None:
        clock, pause = self._host.clock, _RETRY_SECONDS / 2
        try:
            attempt = await self._take_turn(sandbox_id)
            self.places_taken -= 1
            self.poll_by()
            while code := await attempt:
                pause = _RETRY_SECONDS if code in _CHEAP_REFUSALS else min(2 * pause, _LONGEST_RETRY_SECONDS)
                change = self._changes[sandbox_id] = asyncio.Event()
                await clock.wait(change, clock.now() + pause)
                if change.is_set():
                    break
                async with self._retries:
                    attempt = await self._take_turn(sandbox_id)
        finally:
            self._changes.pop(sandbox_id, None)
            self.busy.discard(sandbox_id)
            self.poll_by()

    async def _take_turn(self, sandbox_id: str) -> asyncio.Task[str | None]:
        """Begin an attempt, and return it once it has ended or has had its turn."""
        attempt, ended = self._host.tasks.spawn(self._attempt(sandbox_id)), asyncio.Event()
        attempt.add_done_callback(lambda _: ended.set())
        await self._host.clock.wait(ended, self._host.clock.now() + self._turn)
        return attempt

    async def _attempt(self, sandbox_id: str) -> str | None:
        """The code of its failure, if it is to be tried again."""
        try:
            await self._work(self._host, sandbox_id)
        except Exception as error:
            code = error.code if isinstance(error, TorporError) else "internal"
            if code not in ("sandbox_moved", "daemon_stopping"):  # which another daemon meets
                log.warning("%s of sandbox %s was not met: %s", self._what, sandbox_id, error)
            return None if code == "sandbox_moved" else code
        return None

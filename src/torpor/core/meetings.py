"""Meeting what has fallen due: a task for each sandbox, so that a slow or failing one holds up no other."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from torpor.core.host import Host
from torpor.core.tasks import Job

_RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class Meetings:
    """`look` calls `begin` for those that are due, and returns when the next is. `meet` does the work."""

    def __init__(
        self,
        host: Host,
        what: str,
        look: Callable[[], Awaitable[float | None]],
        meet: Callable[[Host, str], Awaitable[None]],
    ) -> None:
        self._host, self._what, self._look, self._meet = host, what, look, meet
        self._job: Job | None = None
        self.busy: set[str] = set()

    def start(self) -> None:
        self._job = self._host.tasks.job(self._look)

    def look_by(self, moment: float = 0) -> None:
        if self._job is not None:
            self._job.run_by(moment)

    def begin(self, sandbox_id: str) -> None:
        self.busy.add(sandbox_id)
        self._host.tasks.spawn(self._run(sandbox_id))

    async def _run(self, sandbox_id: str) -> None:
        clock = self._host.clock
        try:
            await self._meet(self._host, sandbox_id)
        except Exception as error:
            if (code := getattr(error, "code", None)) != "sandbox_moved":  # which its new host meets
                if code != "daemon_stopping":  # which the next daemon meets
                    log.warning("%s of sandbox %s was not met: %s", self._what, sandbox_id, error)
                await clock.wait(asyncio.Event(), clock.now() + _RETRY_SECONDS)
        finally:
            self.busy.discard(sandbox_id)
            self.look_by()

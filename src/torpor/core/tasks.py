"""The owner of every task that outlives the call that began it."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from torpor.core.clock import Clock
from torpor.core.slots import OvertakenError
from torpor.errors import TorporError

T = TypeVar("T")

_RETRY_SECONDS = 5
_CLOSING_SECONDS = 60

log = logging.getLogger(__name__)


class Job:
    """Work that is due at known times. `step` does what is due, and returns when it is next due."""

    def __init__(self, clock: Clock, step: Callable[[], Awaitable[float | None]]) -> None:
        self._clock, self._step = clock, step
        self._due = 0.0
        self._moved = asyncio.Event()

    def run_by(self, moment: float = 0) -> None:
        if moment < self._due:
            self._due = moment
            self._moved.set()

    async def run(self) -> None:
        while True:
            while self._clock.now() < self._due:
                self._moved.clear()
                await self._clock.wait(self._moved, self._due)
            self._due = math.inf
            try:
                due = await self._step()
            except Exception as error:
                _report(self._step.__qualname__, error)
                due = self._clock.now() + _RETRY_SECONDS
            self._due = min(self._due, math.inf if due is None else due)


class Tasks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._background: set[asyncio.Task[Any]] = set()
        self._shielded: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work in the background, as the daemon. A failure is logged, and shutting down cancels it."""
        task = asyncio.create_task(
            work, name=getattr(work, "__qualname__", None), context=contextvars.Context()
        )
        self._background.add(task)
        task.add_done_callback(self._finished)
        return task

    def job(self, step: Callable[[], Awaitable[float | None]]) -> Job:
        """Run `step` now, and again whenever it or `Job.run_by` says."""
        job = Job(self._clock, step)
        self.spawn(job.run())
        return job

    async def shielded(self, work: Coroutine[Any, Any, T], name: str | None = None) -> T:
        """Run work to its end even if the caller goes away, and then log any failure. Shutting down waits.

        A cancelled caller unwinds at once, so the work must own whatever it uses.
        """
        task = asyncio.create_task(work, name=name or getattr(work, "__qualname__", None))
        self._shielded.add(task)
        task.add_done_callback(self._shielded.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(self._finished)  # nobody else will hear of its failure
            raise

    @property
    def busy(self) -> bool:
        """Whether any shielded work is still running."""
        return bool(self._shielded)

    async def close(self) -> None:
        deadline = asyncio.get_running_loop().time() + _CLOSING_SECONDS
        while tasks := self._background | self._shielded:
            late = asyncio.get_running_loop().time() > deadline
            for task in tasks if late else self._background:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
            if late:
                return

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, OvertakenError):
            _report(task.get_name(), error)


def _report(name: str, error: BaseException) -> None:
    log.error("%s failed: %s", name, error, exc_info=None if isinstance(error, TorporError) else error)

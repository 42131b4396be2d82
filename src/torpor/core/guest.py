"""One living guest: a runtime instance and the channel to its guest agent."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torpor.channel import Channel, Stream
from torpor.core import waits
from torpor.core.clock import Clock
from torpor.errors import NotFoundError, TorporError, UnavailableError
from torpor.guest.streams import Handler
from torpor.runtime.base import Instance

REST_HOLD = "resting"  # the hold on a guest in the `memory` tier
_NO_CEILING = 1 << 60
_MAX_DELETED_FILES, _HOLDERS_SECONDS = 64, 5


@dataclass(frozen=True)
class Reading:
    """A guest's frozen time and CPU time, as totals since it started."""

    frozen_seconds: float = 0
    cpu_seconds: float = 0


class Guest:
    def __init__(self, instance: Instance, clock: Clock) -> None:
        self.instance = instance
        self.config: dict[str, Any] = {}  # the configuration that the guest agent last got
        self.metered = Reading()  # how much of its reading the records already hold
        self.death: str | None = None
        self.on_death: Callable[[str], None] | None = None
        self.ceiling: int | None = None  # where the host's kernel stalls it, if that is known
        self.copied_at = 0.0  # when its agent last worked on a background save; infinity while it does
        self.waits = waits.Waits()  # its sandbox's, once it has one
        self._cpus: float | None = None
        self._saving = asyncio.Lock()
        self._clock = clock
        self._holds: set[str] = set()
        self._switching = asyncio.Lock()
        self._switches: set[asyncio.Task[None]] = set()
        self._frozen_seconds = 0.0
        self._frozen_since = clock.steady() if instance.frozen else None
        self._suspended = self._agent_found = False
        self._handler: Handler | None = None
        self._admitted = asyncio.Event()
        self.channel = Channel("", self._serve, self._broken)
        self.channel.attach(instance.reader, instance.writer)

    @property
    def holds(self) -> frozenset[str]:
        return frozenset(self._holds)

    def use_channel(self, sandbox_id: str, channel: Channel | None = None) -> None:
        """Attach a former guest's channel, to continue its streams, or a new one. Call `greet` next."""
        self.channel.detach()
        self.channel = channel or Channel(sandbox_id, self._serve, self._broken)
        self.channel.handler, self.channel.broken = self._serve, self._broken
        self.channel.attach(self.instance.reader, self.instance.writer)

    def admit(self, handler: Handler | None) -> None:
        """Begin to answer the guest's calls, which have waited for its sandbox to be committed."""
        self._handler = handler
        self._admitted.set()

    def starvation(self, seconds: float) -> waits.Starvation:
        return waits.Starvation(lambda: self.instance.usage().cpu_seconds, self._cpus, seconds)

    def deadline(
        self, what: str, seconds: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Limit a wait for this guest, as `Waits.deadline` does."""
        seconds = waits.ANSWER_SECONDS if seconds is None else seconds
        return self.waits.deadline(what, seconds, self.starvation(seconds))

    async def greet(self, config: dict[str, Any], timeout: float | None = None) -> None:
        async with self.deadline("answer", timeout):
            try:
                await self.channel.greet(config)
            except UnavailableError as error:
                why = self.instance.last_words() or self.death or error.message
                message = f"the guest ended as it started: {why}"
                raise UnavailableError(message, code="sandbox_died") from error
        self.config = config

    async def call(self, method: str, params: dict[str, Any] | None = None) -> dict[str, Any]:
        """Make a quick call to the guest agent, with a deadline.

        Use it for any call under the sandbox's lock.
        """
        async with self.deadline("answer"):
            return await self.channel.call(method, params)

    async def tell(self, config: dict[str, Any]) -> None:
        """Bring a running guest agent's configuration up to date."""
        if not self.channel.connected:
            await self.greet(config)
        elif config != self.config:
            self.config = {}  # if no answer comes, it may have either
            await self.call("configure", config)
            self.config = config

    async def hold(self, reason: str) -> None:
        """Freeze the guest. It stays frozen until every reason has been released.

        A freeze that misses its deadline may yet happen, so release the reason after an error too.
        """
        await self._switch("freeze", self._freeze(reason))

    async def release(self, reason: str) -> None:
        await self._switch("thaw", self._thaw(reason))

    async def _switch(self, what: str, work: Coroutine[Any, Any, None]) -> None:
        """Run a freeze or a thaw, with a deadline on the wait.

        The work goes on after the deadline, since half a switch would leave the state unknown.
        """
        task = asyncio.create_task(work)
        self._switches.add(task)
        task.add_done_callback(self._switches.discard)
        # Mark a failure as retrieved: if the guest has died, its channel reports that.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        async with self.deadline(what):
            await asyncio.shield(task)

    async def _freeze(self, reason: str) -> None:
        async with self._switching:
            self.unsuspend()
            began = self._clock.steady()
            await self.instance.freeze()
            self._holds.add(reason)
            self._frozen_since = self._frozen_since or began

    async def _thaw(self, reason: str) -> None:
        async with self._switching:
            self._holds.discard(reason)
            if not self._holds and self.death is None:
                await self.instance.thaw()
                self._frozen_seconds, self._frozen_since = self.frozen_seconds(), None

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        reason = secrets.token_hex(8)
        await self.find_holders()
        try:
            await self.hold(reason)
            yield
        finally:
            with contextlib.suppress(TorporError):  # it has died, which the channel reports, or it is late
                await self.release(reason)

    def suspend(self) -> None:
        """Stop a guest in which nothing runs, in a way that it cannot notice. It counts as frozen."""
        if not (self._holds or self._switching.locked() or self._suspended):
            self.instance.suspend()
            self._suspended, self._frozen_since = True, self._clock.steady()

    def unsuspend(self) -> None:
        if self._suspended:
            self._suspended, self._frozen_seconds, self._frozen_since = False, self.frozen_seconds(), None
            self.instance.unsuspend()

    async def activity(self) -> object:
        """A value that changes whenever a program runs. None while anything does, or the guest is frozen."""
        if self._holds:
            return None
        if not self.instance.sees_programs:
            return (await self._call_quietly("activity")).get("switches")
        if not self._agent_found:
            self._agent_found = True
            with contextlib.suppress(TorporError):  # an older agent counts as a program
                if type(marker := (await self._call_quietly("autosave.marker")).get("marker")) is int:
                    await self.instance.find_agent(marker)
        return self.instance.activity()

    async def _call_quietly(self, method: str) -> dict[str, Any]:
        with self.channel.open(method, quietly=True) as stream:
            return await stream.result()

    async def find_holders(self) -> None:
        """Learn which processes have deleted files open, for the error of a save. Call it before a freeze."""
        if self._holds or not self.channel.connected or not self.config.get("volumes"):
            return
        self.instance.holders = {}
        if files := (await asyncio.to_thread(self.instance.deleted_files))[:_MAX_DELETED_FILES]:
            with contextlib.suppress(TorporError, TimeoutError, TypeError, ValueError, KeyError):
                async with asyncio.timeout(_HOLDERS_SECONDS):
                    found = (await self.channel.call("volumes.holders", {"files": files}))["holders"]
                named = (f"process {pid:d} ({str(command)[:80]!r})" if pid else "" for pid, command in found)
                self.instance.holders = dict(zip(files, named, strict=False))

    def limit_cpu(self, cpus: float | None) -> bool:
        """Limit the guest's CPU time. Returns False if the host's kernel cannot do it."""
        done = self.instance.limit_cpu(cpus)
        self._cpus = cpus if done else None
        return done

    async def limit_memory(self, size: int) -> bool:
        """Limit the guest's memory. Returns False if the host's kernel cannot do it.

        A save lifts the limit, so this waits for the save to end.
        """
        async with self._saving:
            done = await asyncio.to_thread(self.instance.limit_memory, size)  # it may drop caches first
            self.ceiling = size if done else self.ceiling
            return done

    async def save(self, folder: Path) -> None:
        async with self.held(), self._saving:
            # What a save writes counts as the guest's page cache, and a frozen guest cannot grow.
            self.instance.limit_memory(_NO_CEILING)
            self.ceiling = None
            before = self.instance.usage().cpu_seconds
            # gVisor notes traffic on the channel even while it writes its state. Half of that note in a
            # checkpoint leaves the restored agent deaf for good.
            async with self.channel.suspended():
                with self._unthrottled():
                    await self._write(folder)
            spent = max(0, self.instance.usage().cpu_seconds - before)
        self.metered = Reading(self.metered.frozen_seconds, self.metered.cpu_seconds + spent)

    async def _write(self, folder: Path) -> None:
        async with self.waits.interruptible(folder):
            self.waits.saves += 1
            try:
                await self.instance.save(folder)
            except asyncio.CancelledError:
                if self.waits.is_cut:  # nobody knows what state that leaves its runtime in
                    self.declare_dead("its save was cut short")
                raise
            finally:
                self.waits.saves -= 1

    async def stall(self, marker: int, seconds: float, work: Callable[[], Awaitable[object]]) -> bool:
        """Run `work` under `Instance.stall`.

        It waits until the guest is not frozen, and a freeze waits for it.
        """
        while True:
            async with self._switching:
                if not self._holds:
                    self.unsuspend()
                    with self._unthrottled():
                        return await self.instance.stall(marker, seconds, work)
            await asyncio.sleep(0.01)

    @contextlib.contextmanager
    def _unthrottled(self) -> Iterator[None]:
        """Lift the CPU limit, since saving is the host's work and not the guest's."""
        if self._cpus is not None:
            self.instance.limit_cpu(None)
        try:
            yield
        finally:
            if self._cpus is not None:
                self.instance.limit_cpu(self._cpus)

    def frozen_seconds(self) -> float:
        since = self._frozen_since
        return self._frozen_seconds + (0 if since is None else self._clock.steady() - since)

    def reading(self) -> Reading:
        cpu_seconds = max(self.instance.usage().cpu_seconds, self.metered.cpu_seconds)
        return Reading(self.frozen_seconds(), cpu_seconds)

    async def kill(self) -> None:
        """End the guest's processes. Its streams stay open: close them, or hand them to the next guest."""
        self.on_death, self.death = None, self.death or "it was ended"
        if self.channel.handler == self._serve:
            self.channel.detach()
        await self.instance.kill()

    def declare_dead(self, why: str) -> None:
        """Report the guest as dead, so that its sandbox fails or recovers and its processes are ended."""
        if self.death is None:
            self._broken(why)

    def _broken(self, why: str) -> None:
        self.death = why
        if self.on_death is not None:
            self.on_death(why)

    async def _serve(self, stream: Stream) -> dict[str, Any] | None:
        await self._admitted.wait()
        if self._handler is None:
            raise NotFoundError("this guest belongs to no sandbox", code="no_sandbox")
        return await self._handler(stream)

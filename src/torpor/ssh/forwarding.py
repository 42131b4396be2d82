"""One connection of `ssh -L` or `ssh -D`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

import asyncssh

from torpor.errors import TorporError
from torpor.sdk.tunnel import Tunnel
from torpor.ssh.channel import ChannelPipe


class Forwarding(ChannelPipe, asyncssh.SSHTCPSession[bytes]):
    def __init__(
        self, tunnel: Tunnel, tasks: asyncio.TaskGroup, report: Callable[[TorporError], None]
    ) -> None:
        super().__init__()
        self._tunnel, self._report = tunnel, report
        self._started = asyncio.Event()
        self._task = tasks.create_task(self._run())

    def session_started(self) -> None:
        self._started.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not (self._ended_here and self._ended_there):  # else its last bytes may be on their way
            self._task.cancel()

    async def _run(self) -> None:
        async with contextlib.aclosing(self._tunnel):
            await self._started.wait()
            try:
                with contextlib.suppress(OSError):  # the client has gone
                    await self._tunnel.relay(self)
            except TorporError as error:
                self._report(error)
            self._channel.close()

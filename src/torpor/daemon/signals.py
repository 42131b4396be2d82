"""What the signals that stop the daemon mean for its sandboxes. A fleet's host drains instead.

SIGINT             They go on running. Ctrl-C and `torpor daemon stop` send it.
SIGTERM, SIGHUP    They are saved, unless systemd is only restarting the service.
"""

from __future__ import annotations

import asyncio
import signal

from torpor.core.host import Host
from torpor.daemon import systemd
from torpor.daemon.delegation import Holder
from torpor.features.shutdown import Shutdown
from torpor.runtime import children


class Signals:
    def __init__(self, stopping: asyncio.Event) -> None:
        self._stopping = stopping
        self._terminated = False
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stopping.set)
        loop.add_signal_handler(signal.SIGTERM, self._terminate)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(signal.SIGHUP, self._terminate)

    def watch_guests(self, host: Host) -> None:
        """Treat a SIGTERM that a guest gets during a host shutdown as if the daemon had got it.

        Guests that the service has adopted may still be in a login session, and systemd ends every session
        before it signals the service.
        """

        async def watch() -> None:
            signalled = host.use(Shutdown).guest_signalled
            while await signalled.wait() and not self._stopping.is_set():
                signalled.clear()
                if await asyncio.to_thread(systemd.host_is_stopping):
                    self._terminate()

        if not host.cluster.shared:
            host.tasks.spawn(watch())

    async def watch_holder(self, holder: Holder) -> None:
        """Act on a SIGTERM to the holder, which means that its unit is being stopped."""
        await children.readable(holder.signals.fileno())
        signalled = bool(holder.signals.read(1))
        if signalled and await asyncio.to_thread(holder.ends_the_daemon):
            self._terminate()
        else:
            await asyncio.to_thread(holder.end)

    async def finish(self, host: Host) -> None:
        """Save the sandboxes if the signal asks for it. Call this once the daemon takes no more calls."""
        saves = self._terminated and not host.cluster.shared
        if saves and not await asyncio.to_thread(systemd.service_is_restarting):
            await host.use(Shutdown).save_all()

    def _terminate(self) -> None:
        self._terminated = True
        self._stopping.set()

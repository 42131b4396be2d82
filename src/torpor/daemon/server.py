"""Running a daemon: its lock, its socket, its signals."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import gc
import logging
import logging.handlers
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from torpor import config, settings, wire
from torpor.core.host import Host
from torpor.core.startup import open_host
from torpor.errors import ConflictError
from torpor.routes.access import LOCAL
from torpor.routes.app import build_app

_HANDOVER_SECONDS = 90  # a daemon that is stopping finishes the moves that it has begun
_HOME_CHECK_SECONDS = 10

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """Serves one socket. Unlike its base it leaves signals alone, and does not tick while idle."""

    def __init__(self, app: ASGIApp, stopping: asyncio.Event, **options: Any) -> None:
        quiet: dict[str, Any] = {
            "lifespan": "off",
            "log_config": None,
            "access_log": False,
            "server_header": False,
        }
        quiet |= {"proxy_headers": False, "timeout_keep_alive": 120, "timeout_graceful_shutdown": 1}
        super().__init__(uvicorn.Config(app, **quiet | options))
        self._stopping = stopping

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A client whose connection breaks repeats its call, so there is nothing to wait for.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def run(ready: Callable[[], None] = lambda: None, *, log_file: bool = False) -> None:
    """Serve until SIGTERM or SIGINT. Sandboxes go on afterwards."""
    home = config.ensure_home(config.home())
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _only_daemon(home):
        _log_to(home / "daemon.log" if log_file else None)
        uvloop.run(_serve(home, ready))


def _log_to(path: Path | None) -> None:
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=16 << 20, backupCount=1) if path else None
    pattern = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(level=logging.WARNING, format=pattern, handlers=[handler or logging.StreamHandler()])
    logging.getLogger("torpor").setLevel(logging.INFO)


@contextlib.contextmanager
def _only_daemon(home: Path) -> Iterator[None]:
    with (home / wire.LOCK).open("a") as lock:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if wire.daemon_pid(home) or time.monotonic() > deadline:
                message = (
                    f"a daemon already runs in {home}; `torpor daemon stop` ends it and keeps its sandboxes"
                )
                raise ConflictError(message, code="daemon_running")
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def _local_socket(home: Path) -> Iterator[socket.socket]:
    path = home / wire.SOCKET
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with wire.short_path(path) as name:
            listener.bind(name)
        path.chmod(0o600)  # nobody can connect before `listen`
        listener.listen(2048)
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def _serve(home: Path, ready: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with open_host(home, config.cache()) as host:
        app = build_app(host)
        app.state.url = f"unix://{home / wire.SOCKET}"
        settings.refuse_unknown_keys()

        async def local(scope: Scope, receive: Receive, send: Send) -> None:
            await app({**scope, LOCAL: True}, receive, send)

        with _local_socket(home) as listener:
            host.tasks.spawn(_end_with_home(host, stopping))
            gc.freeze()  # what start-up made stays, so collections need not walk it
            log.info("serving %s", app.state.url)
            ready()
            await Server(local, stopping).serve([listener])


async def _end_with_home(host: Host, stopping: asyncio.Event) -> None:
    """If somebody deletes the home, no later daemon could find these guests."""
    own = (host.home / wire.LOCK).stat()
    with contextlib.suppress(FileNotFoundError):
        while os.path.samestat(own, (host.home / wire.LOCK).stat()):
            await asyncio.sleep(_HOME_CHECK_SECONDS)
    if not (host.home / "records.db").exists():
        await asyncio.gather(*(guest.kill() for _, guest in host.slots.living()))
    stopping.set()

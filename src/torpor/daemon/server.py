"""Running a daemon: its lock, its socket, its signals."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import gc
import logging
import os
import resource
import socket
import ssl
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from torpor import config, plugins, settings, wire
from torpor.core.host import Host
from torpor.core.lifecycle.startup import open_host
from torpor.daemon import delegation, logs, malloc, systemd, tls
from torpor.daemon.middleware import wrap
from torpor.daemon.signals import Signals
from torpor.errors import ConflictError, UnavailableError
from torpor.features import registry
from torpor.features.auth.keys import Keys
from torpor.features.serving import ServerSettings, Serving
from torpor.routes.app import build_app
from torpor.routes.head_limits import BoundedHttp
from torpor.routes.ingress import listener_options
from torpor.runtime import cgroups

_HANDOVER_SECONDS = 90  # a daemon that is stopping finishes the moves that it has begun
_HOME_CHECK_SECONDS = 10

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """Serves one socket. Unlike its base it leaves signals alone, and does not tick while idle."""

    def __init__(
        self, app: ASGIApp, stopping: asyncio.Event, context: ssl.SSLContext | None = None, **options: Any
    ) -> None:
        quiet: dict[str, Any] = {
            "lifespan": "off",
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "http": BoundedHttp,
            "ws_max_size": 16 << 20,
            "ws_ping_timeout": None,  # a pong waits behind a slow reader's bytes; TCP notices a dead peer
        }
        quiet |= {"proxy_headers": False, "timeout_keep_alive": 120, "timeout_graceful_shutdown": 1}
        super().__init__(uvicorn.Config(app, **quiet | options))
        self.config.load()
        self.config.ssl = context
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


def check_settings() -> ServerSettings:
    """Refuse, before anything is stopped or started, what would keep the server from listening."""
    wanted = ServerSettings.load()
    wanted.refuse_contradictions()
    if wanted.tls_cert is not None:
        tls.load(wanted.tls_cert, wanted.tls_key)
    return wanted


def run(ready: Callable[[], None] = lambda: None, *, in_background: bool = False) -> None:
    """Serve until a signal says to stop. `signals` decides what becomes of the sandboxes."""
    home = config.ensure_home(config.home())
    check_settings()
    os.umask(0o022)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with _daemon_lock(home):
        if systemd.host_is_stopping():  # it would wake the sandboxes, and no SIGTERM would follow
            raise UnavailableError("the host is shutting down; try again later", code="host_stopping")
        logs.configure(home / "daemon.log" if in_background else None)
        holder = delegation.enter_scope(home, in_background=in_background)
        cgroups.settle()
        uvloop.run(_serve(home, ready, holder))


@contextlib.contextmanager
def _daemon_lock(home: Path) -> Iterator[None]:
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


async def _serve(home: Path, ready: Callable[[], None], holder: delegation.Holder | None) -> None:
    stopping = asyncio.Event()
    signals = Signals(stopping)
    app = build_app(None)  # first, since it blocks the loop for long enough to lose a fleet's lease
    for module in plugins.modules("torpor.daemon.mounts"):
        module.mount(app)
    malloc.keep_buffers()
    async with open_host(home, config.cache(), registry.features()) as host:
        app.state.host = host
        signals.watch_guests(host)
        if holder is not None:
            host.tasks.spawn(signals.watch_holder(holder))
        settings.refuse_unknown_keys()
        serving = host.use(Serving)
        local, remote = (wrap(app, host.use(Keys), local=each) for each in (True, False))
        if host.cluster.shared:
            from torpor.daemon import forwarding
            from torpor.features.fleet.feature import Fleet

            local, remote = forwarding.join(host.use(Fleet), local, remote, stopping)
        with _local_socket(home) as listener:
            servers = [(Server(local, stopping), listener)]
            if serving.listening is not None:
                servers.append((_tcp_server(remote, stopping, serving), serving.listening))
            host.tasks.spawn(_stop_when_home_goes(host, stopping))
            gc.freeze()  # what start-up made stays, so collections need not walk it
            gc.enable()
            log.info("serving %s", serving.listen_url or f"unix://{home / wire.SOCKET}")
            ready()
            async with asyncio.TaskGroup() as group:
                for server, bound in servers:
                    group.create_task(server.serve([bound]))
                either: list[asyncio.Future[Any]] = [serving.loopback, group.create_task(stopping.wait())]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not stopping.is_set():
                    await Server(remote, stopping).serve([serving.loopback.result()])
        await signals.finish(host)


def _tcp_server(app: ASGIApp, stopping: asyncio.Event, serving: Serving) -> Server:
    # Behind a proxy, visitors see its scheme and port.
    seen = urllib.parse.urlsplit(serving.url())
    port = seen.port or (443 if seen.scheme == "https" else 80)
    options = listener_options(serving.host, serving.settings.listener_domain, scheme=seen.scheme, port=port)
    return Server(app, stopping, tls.server_context(serving), **options)


async def _stop_when_home_goes(host: Host, stopping: asyncio.Event) -> None:
    """Stop when the home goes. Its guests are killed if it was deleted, and go on if it was moved."""
    own, instances = (host.home / wire.LOCK).stat(), os.open(host.home / "instances", os.O_RDONLY)
    try:
        with contextlib.suppress(FileNotFoundError):
            while os.path.samestat(own, (host.home / wire.LOCK).stat()):
                await asyncio.sleep(_HOME_CHECK_SECONDS)
        if not os.listdir(instances):
            await asyncio.gather(*(guest.kill() for _, guest in host.slots.living()))
    finally:
        os.close(instances)
    stopping.set()

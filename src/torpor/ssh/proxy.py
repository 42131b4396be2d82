"""An SSH server for one connection to one sandbox, on standard input and output.

It asks for no password or key. Its only client is the ssh that started it, and the daemon checks every call.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

import asyncssh

from torpor.errors import InvalidError, TorporError
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.tunnel import Tunnel
from torpor.ssh.config import DEFAULT_USER
from torpor.ssh.forwarding import Forwarding
from torpor.ssh.session import Session

Report = Callable[[TorporError], None]

# ssh reports that its own output has closed only to a server whose name begins like this.
_VERSION = "OpenSSH_compatible Torpor"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_LEAVING_SECONDS = 30  # to hang up on the processes, which may mean a wake from disk
_READ_BYTES = 256 << 10
# A client takes the first of its own list that is offered, and these cost the least here.
_CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"]


class _Server(asyncssh.SSHServer):
    def __init__(self, sandbox: AsyncSandbox, tasks: asyncio.TaskGroup, report: Report) -> None:
        self._sandbox, self._tasks, self._report = sandbox, tasks, report
        self._user: str | None = None
        self._is_open = True

    def begin_auth(self, username: str) -> bool:
        self._user = None if username == DEFAULT_USER else username
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open = False

    def session_requested(self) -> Session:
        return Session(self._sandbox, self._user, self._tasks)

    async def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Forwarding:
        try:
            if dest_host.lower() not in _LOOPBACK:
                message = f"ssh forwards only to the sandbox's localhost, not to {dest_host!r:.80}"
                raise InvalidError(message, code="not_loopback")
            tunnel = await Tunnel.open(self._sandbox, dest_port)
        except TorporError as error:
            self._report(error)
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, error.code) from error
        if not self._is_open:
            await tunnel.aclose()
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "the client has gone")
        return Forwarding(tunnel, self._tasks, self._report)


async def serve(reference: str, report: Report) -> None:
    """Serve until the client hangs up. `report` is told why a forwarded connection has failed."""
    sandbox = await AsyncSandbox.get(reference)
    _outlive_the_client()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as leaving, asyncio.TaskGroup() as tasks:
            with contextlib.suppress(asyncssh.Error, OSError):  # ssh has its own words for a failed handshake
                connection = await asyncssh.run_server(
                    _stdio_socket(),
                    server_factory=lambda: _Server(sandbox, tasks, report),
                    server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
                    server_version=_VERSION,
                    encryption_algs=_CIPHERS,
                    compression_algs=["none"],
                    encoding=None,
                    line_editor=False,
                    agent_forwarding=False,
                    gss_host=None,
                    max_sessions=None,
                )
                await connection.wait_closed()
            leaving.reschedule(asyncio.get_running_loop().time() + _LEAVING_SECONDS)


def _outlive_the_client() -> None:
    """End only when the input does. ssh sends SIGHUP as it exits, and a terminal's signals reach us both."""
    for number in signal.Signals:  # by name, since Windows has no SIGHUP
        if number.name in ("SIGHUP", "SIGINT", "SIGTERM"):
            signal.signal(number, lambda *_: None)


def _stdio_socket() -> socket.socket:
    """A socket that stands for standard input and output. Threads copy, as no loop on Windows could."""
    near, far = socket.socketpair()

    def inward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, _READ_BYTES):
                near.sendall(data)
        with contextlib.suppress(OSError):
            near.shutdown(socket.SHUT_WR)

    def outward() -> None:
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as output:
            while data := near.recv(_READ_BYTES):
                output.write(data)
                output.flush()
        with contextlib.suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)

    for copy in (inward, outward):
        threading.Thread(target=copy, daemon=True).start()
    return far

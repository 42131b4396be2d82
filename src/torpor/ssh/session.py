"""One SSH session: a shell, a command or SFTP, as a process in the sandbox."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from importlib import resources
from typing import Any

import asyncssh

from torpor import races
from torpor.errors import TorporError, UnavailableError
from torpor.sdk.processes import MAX_WRITE, AsyncProcess, Chunk, ProcessInfo
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.terminal import terminal_env
from torpor.ssh.channel import ChannelPipe

FAILED = 255  # as ssh exits for an error of its own

_SIGHUP, _SIGPIPE = 1, 13  # as the guest numbers them
_MAX_SIZE = 10_000
_PAUSED_SECONDS = 0.5
_GUEST_PYTHON = "/.torpor/python/bin/python3"
_LOGIN_SHELL = [
    *("/bin/sh", "-c"),
    'case $SHELL in */nologin|*/false) SHELL=;; esac; [ -x "$SHELL" ] || SHELL=/bin/sh; exec "$SHELL" -l',
]

_Output = AsyncGenerator[ProcessInfo | Chunk, None]


class Session(ChannelPipe, asyncssh.SSHServerSession[bytes]):
    _channel: asyncssh.SSHServerChannel[bytes]

    def __init__(self, sandbox: AsyncSandbox, user: str | None, tasks: asyncio.TaskGroup) -> None:
        super().__init__()
        self._sandbox, self._user, self._tasks = sandbox, user, tasks
        self._terminal: str | None = None  # its kind
        self._unheard = False  # the client can no longer pass on standard output
        self._resized = asyncio.Event()
        self._signals: asyncio.Queue[str] = asyncio.Queue()

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        # asyncssh has no callback for this request, but finds each request's handler by its name.
        chan._process_eow_at_openssh_dot_com_request = self._end_of_write

    def _end_of_write(self, packet: object) -> bool:
        self._unheard = True
        return True

    def pty_requested(self, term_type: str, term_size: object, term_modes: object) -> bool:
        self._terminal = term_type
        return True

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self._terminal is not None:
            self._resized.set()

    def signal_received(self, signal: str) -> None:
        self._signals.put_nowait(signal)

    def session_started(self) -> None:
        self._tasks.create_task(self._run())

    async def _run(self) -> None:
        self._channel.pause_reading()  # until there is a process to take the input
        with contextlib.suppress(OSError):  # the client has gone
            try:
                code = await self._serve()
            except TorporError as error:
                code = FAILED
                self._tell(f"error: {error} [{error.code}]")
            self.end()
            self._channel.exit(code)

    async def _serve(self) -> int:
        """Run the process to its end, and return its exit code. One that loses its client is hung up on."""
        process, output = await self._start()
        try:
            async with contextlib.aclosing(output):
                others = self._feed(process), self._resize(process), self._signal(process)
                await races.first(self._show(process, output), self.closed.wait(), *others)
        finally:
            if process.last_info.state != "exited":
                await self._hang_up(process)
        return 128 + _SIGPIPE if (code := process.last_info.exit_code) is None else code

    async def _start(self) -> tuple[AsyncProcess, _Output]:
        sandbox, command = self._sandbox, self._channel.get_command()
        options: dict[str, Any] = {"user": self._user, "env": self._env()}
        if self._channel.get_subsystem():
            process = await self._start_sftp()
        elif self._terminal is not None:
            options |= {"pty": True, **self._size()}
            process = await sandbox.spawn(command or _LOGIN_SHELL, **options)
        elif not command:
            process = await sandbox.spawn(_LOGIN_SHELL, **options)
        else:  # an exec, which keeps the sandbox awake until it ends
            output = sandbox.exec_stream(command, keep_stdin=True, **options)
            return AsyncProcess(sandbox._client, sandbox._path, vars(await anext(output))), output
        return process, process._read(owner=True, keep_awake=False)

    async def _start_sftp(self) -> AsyncProcess:
        """Send the server's source as its first input, so that it needs nothing of the image or the agent."""
        source = resources.files(__package__).joinpath("sftp_server.py").read_bytes()
        loader = f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
        process = await self._sandbox.spawn([_GUEST_PYTHON, "-ISc", loader, "sftp"], user=self._user)
        self._unread.insert(0, source)
        return process

    def _env(self) -> dict[str, str]:
        """What the client has sent, but for its locale, which the image is unlikely to have."""
        sent = self._channel.get_environment()
        env = {name: value for name, value in sent.items() if name != "LANG" and not name.startswith("LC_")}
        return terminal_env(self._terminal or "") | env

    def _size(self) -> dict[str, int]:
        cols, rows, _, _ = self._channel.get_terminal_size()
        return {"rows": min(rows or 24, _MAX_SIZE), "cols": min(cols or 80, _MAX_SIZE)}

    async def _show(self, process: AsyncProcess, output: _Output) -> None:
        expected, info = 0, process.last_info
        async for item in output:
            if isinstance(item, Chunk):
                if self._unheard and item.stream == "stdout":  # as in `ssh HOST yes | head`
                    return
                self._require_whole(item.offset, expected)
                expected = item.offset + len(item.data)
                await self.send(item.data, asyncssh.EXTENDED_DATA_STDERR if item.stream == "stderr" else None)
            else:
                info = item
        self._require_whole(info.output_end, expected)
        process.last_info = info

    def _require_whole(self, offset: int, expected: int) -> None:
        """Refuse a gap or a repeat, which would damage a file in silence. A terminal's user can see it."""
        if offset != expected and self._terminal is None:
            message = "some output was lost, as by a recovery or a full disk on the host; run it again"
            raise UnavailableError(message, code="output_lost", sandbox_id=self._sandbox.id)

    async def _feed(self, process: AsyncProcess) -> None:
        try:
            while data := await self.receive():
                for start in range(0, len(data), MAX_WRITE):
                    await self._write(process, data[start : start + MAX_WRITE])
            await self._write(process, b"")
        except TorporError as error:
            if error.code not in ("process_finished", "stdin_closed"):
                raise
            while await self.receive():  # so that the client is not held up
                pass
        await self.closed.wait()

    async def _write(self, process: AsyncProcess, data: bytes) -> None:
        """Write input, or end it if there is none. While the sandbox is paused, this waits."""
        told = self._terminal is None
        while True:
            try:
                return await process.write(data, close=not data)
            except TorporError as error:
                if error.code != "sandbox_paused":
                    raise
            if not told:
                told = True
                self._tell("the sandbox is paused; your keys wait until it is resumed")
            await asyncio.sleep(_PAUSED_SECONDS)

    async def _resize(self, process: AsyncProcess) -> None:
        while await self._resized.wait():
            self._resized.clear()
            size = self._size()
            with contextlib.suppress(TorporError):  # whatever matters to the session also ends its output
                await process.resize(size["rows"], size["cols"])

    async def _signal(self, process: AsyncProcess) -> None:
        while True:
            name = await self._signals.get()
            with contextlib.suppress(TorporError):
                await process.kill(name)

    async def _hang_up(self, process: AsyncProcess) -> None:
        """Signal the process. The guest agent goes on reading its output, so no broken pipe would end it."""
        with contextlib.suppress(TorporError):
            await process.kill(_SIGHUP)
            if self._terminal is None:
                await process.write(b"", close=True)

    def _tell(self, text: str) -> None:
        line = f"torpor: {text}\n" if self._terminal is None else f"\r\ntorpor: {text}\r\n"
        self._channel.write_stderr(line.encode(errors="replace"))

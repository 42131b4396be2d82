"""Groups and their members, as frameworks that were written for Docker expect them to behave.

The back ends for Inspect and Harbor share this module, which needs neither.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import posixpath
import secrets
import shlex
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import anyio

from torpor import AsyncGroup, AsyncSandbox, Chunk, ProcessInfo, Result, TorporError

T = TypeVar("T")
OnOutput = Callable[[Chunk], Awaitable[None]]

_SIGNAL_SECONDS = 10  # a guest that does not answer must not hold up a cancellation
# Why a command could not start, and the exit code that a shell gives for it.
_EXIT_CODES = {
    "command_not_found": 127,
    "command_not_executable": 126,
    "cwd_not_found": 126,
    "cwd_not_a_folder": 126,
    "permission_denied": 126,
    "user_not_found": 126,
}


def literal(text: str) -> str:
    """Write text so that Compose finds no variable in it."""
    return text.replace("$", "$$")


def failed_start(error: TorporError) -> Result:
    """Turn a command's failure to start into a result, as `docker exec` does. Raise any other error."""
    if error.code not in _EXIT_CODES:
        raise error
    return Result(_EXIT_CODES[error.code], b"", f"{error.message}\n".encode(errors="replace"), False, False)


async def to_the_end(work: Awaitable[T]) -> T:
    """Finish `work` even if the caller is cancelled, and only then pass the cancellation on."""
    task, cancelled = asyncio.ensure_future(work), None
    with anyio.CancelScope(shield=True):  # anyio would repeat its cancellation at every await
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        with contextlib.suppress(Exception):
            task.result()
        raise cancelled
    return task.result()


async def cancelled_once(work: Awaitable[T]) -> T:
    """Await `work`. Pass it only the first cancellation, and give it the time to undo what it has done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await to_the_end(asyncio.gather(task, return_exceptions=True))
        raise
    return task.result()


async def terminate(labels: Mapping[str, str]) -> None:
    """End every group that has the labels. That includes any whose maker was cancelled before the reply."""

    async def sweep() -> None:
        ending = (group.terminate() for group in await AsyncGroup.list(labels))
        for outcome in await asyncio.gather(*ending, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    await to_the_end(sweep())


async def restrict_sudo(members: Iterable[AsyncSandbox]) -> None:
    """Keep `sudo` to the users that the image names, since a task may hide files from its agent."""
    for member in members:
        await member.files.write("/etc/torpor-strict-sudo", b"", user="root")


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A group that has been set up once, and that waits on disk to be forked."""

    group: AsyncGroup
    ports: Mapping[str, Sequence[tuple[int, bool, bool]]]  # by alias: each port, `public` and `tcp`

    @classmethod
    async def of(cls, group: AsyncGroup) -> Prepared:
        """Pause the group, so that all forks start from one moment and none has to save it again."""
        members, ports = await group.sandboxes(), {}
        await restrict_sudo(members.values())
        for alias, member in members.items():
            listeners = await member.listeners()
            ports[alias] = [(each.port, each.public, each.tcp) for each in listeners]
            for each in listeners:
                await each.close()
        await group.pause("disk")
        return cls(group, ports)

    async def fork(self, labels: Mapping[str, str]) -> tuple[AsyncGroup, dict[str, Container]]:
        """Make a running copy, with ports of its own. A failure or a cancellation leaves none."""
        mark = {"fork.mark": secrets.token_hex(8)}
        try:
            (group,) = await to_the_end(self.group.fork(labels={**labels, **mark}))
            members = await Container.all_of(group)
            for alias, member in members.items():
                for port in self.ports[alias]:
                    await member.sandbox.listener(*port)
        except BaseException:
            with contextlib.suppress(TorporError):
                await terminate(mark)
            raise
        return group, members


@dataclasses.dataclass(frozen=True)
class Container:
    """A sandbox whose commands start in one folder whoever runs them, as with `docker exec`."""

    sandbox: AsyncSandbox
    workdir: str

    @classmethod
    async def all_of(cls, group: AsyncGroup) -> dict[str, Container]:
        """The members of a group, by alias."""
        members = await group.sandboxes()
        return {alias: cls(each, (await each.files.stat(".")).path) for alias, each in members.items()}

    def path(self, path: str | None) -> str:
        return posixpath.join(self.workdir, path) if path else self.workdir

    async def run(
        self,
        argv: Sequence[str],
        *,
        keep: int,
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run a command, and return the last `keep` bytes of each stream. A cancellation sends it SIGTERM."""

        async def attempt(command: Sequence[str]) -> Result:
            items = self.sandbox.exec_stream(
                command, self.path(cwd), env, user or None, timeout or None, keep_stdin=bool(stdin)
            )
            async with contextlib.aclosing(items):
                return await self._follow(items, stdin, keep, on_output)

        try:
            return await attempt(argv)
        except TorporError as error:
            if error.code not in ("command_too_large", "body_too_large"):
                raise
        # Linux takes more arguments than one call of the API does, so they travel in a file.
        script, files = f"/tmp/.torpor-{secrets.token_hex(8)}", self.sandbox.files
        try:
            await files.write(script, f"exec {shlex.join(argv)}\n", mode=0o400, user=user or None)
            return await attempt(["/bin/sh", script])
        finally:
            with contextlib.suppress(TorporError):
                await to_the_end(files.remove(script, missing_ok=True))

    async def _follow(
        self,
        items: AsyncIterator[ProcessInfo | Chunk],
        stdin: str | bytes | None,
        keep: int,
        on_output: OnOutput | None,
    ) -> Result:
        tails = {"stdout": _Tail(keep), "stderr": _Tail(keep)}
        info: ProcessInfo | None = None
        feeding: asyncio.Future[None] | None = None
        try:
            async for item in items:
                if isinstance(item, Chunk):
                    tails[item.stream].add(item.data)
                    if on_output:
                        await on_output(item)
                    continue
                if stdin and info is None:
                    feeding = asyncio.ensure_future(self._feed(item.id, stdin))
                info = item
            if feeding:
                await feeding
        except BaseException:
            if feeding:
                feeding.cancel()
            if info and info.state != "exited":
                await to_the_end(self._signal(info.id, "TERM"))
            raise
        assert info is not None and info.exit_code is not None  # or the stream would have raised
        stdout, stderr = (tail.kept() for tail in tails.values())
        truncated = len(stdout) + len(stderr) < info.output_end
        return Result(info.exit_code, stdout, stderr, info.timed_out, truncated)

    async def _feed(self, process: str, data: str | bytes) -> None:
        try:
            await (await self.sandbox.process(process)).write(data, close=True)
        except TorporError as error:
            if error.code not in ("process_finished", "stdin_closed"):  # it need not read everything
                await self._signal(process, "KILL")  # or it would wait for the rest
                raise

    async def _signal(self, process: str, signal: str) -> None:
        with contextlib.suppress(TorporError, TimeoutError):
            async with asyncio.timeout(_SIGNAL_SECONDS):
                await (await self.sandbox.process(process)).kill(signal)


class _Tail:
    """The last bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size, self._pieces = limit, 0, deque[bytes]()

    def add(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        while self._size - len(self._pieces[0]) >= self._limit:
            self._size -= len(self._pieces.popleft())

    def kept(self) -> bytes:
        return b"".join(self._pieces)[-self._limit :]

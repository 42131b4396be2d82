"""The short test that a build of runsc must pass on this host before new sandboxes get it.

It boots a guest with a volume, checks vector registers across a signal, and takes a blocked server through
two saves and restores and a fork, checking the network and the volume's owners each time.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torpor import toolchain, wire
from torpor.channel import Channel
from torpor.errors import SetupError, TorporError
from torpor.runtime import owners, quota
from torpor.runtime.base import Launch, Mount
from torpor.runtime.gvisor.instance import GvisorInstance
from torpor.toolchain.agent import write_agent
from torpor.toolchain.host import require_space

_SECONDS = 600  # it takes a few on a real CPU
_BYTES = 128 << 20
_PROGRAMS = Path(__file__).with_name("self_test_programs.py")
_CONFIG = {"id": "self-test", "generation": 1, "env": {}, "user": "user"}
_FILE = "/.torpor/volumes/test/file"
_IN_ANOTHER_PROCESS = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


def run(program: Path, cache: Path, folder: Path, progress: toolchain.Progress) -> dict[str, Any]:
    """Test a build, working below `folder`. Returns what it found, or raises `self_test_failed`. Blocks.

    It runs in a process of its own, so that the caller's guests, event loop and control groups play no part.
    """
    parts = toolchain.ensure_base(cache, progress).path, toolchain.ensure_interpreter(cache, progress).path
    folder.mkdir(parents=True, exist_ok=True)
    require_space(folder, _BYTES)
    argv = [sys.executable, "-P", "-c", _IN_ANOTHER_PROCESS, *map(str, (program, *parts, cache, folder))]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise SetupError(f"it failed its self-test on this host: {why}", code="self_test_failed")
    return dict(json.loads(done.stdout))


def main(*paths: str) -> None:
    program, image, interpreter, cache, folder = map(Path, paths)
    os.umask(0o022)  # as in the daemon
    with tempfile.TemporaryDirectory(prefix=".self-test-", dir=folder) as name:
        write_agent(agent := Path(name, "agent"))
        launch = Launch(program, image, interpreter, agent, cores=1, memory_mb=256, disk_mb=64)
        print(json.dumps(asyncio.run(SelfTest(launch, cache, Path(name)).run())))


@dataclasses.dataclass
class _Guest:
    instance: GvisorInstance
    channel: Channel

    async def run(self, *command: str, user: str = "user", first_line: bool = False) -> str:
        """What a command prints."""
        spec = {"id": secrets.token_hex(4), "command": command, "user": user, "background": first_line}
        process, output = (await self.channel.call("process.start", {"spec": spec}))["id"], b""
        with self.channel.open("process.output", {"process": process, "offset": 0}) as stream:
            while not (first_line and b"\n" in output) and (head := await stream.receive(1)):
                kind, _, length = wire.RECORD.unpack(
                    head + await stream.receive_exactly(wire.RECORD.size - 1)
                )
                data = await stream.receive_exactly(length)
                output += b"" if kind == wire.INFO else data
        return output.decode(errors="replace").strip()

    async def call(self, function: str, *, first_line: bool = False) -> str:
        return await self.run("python3", "-c", _PROGRAMS.read_text(), function, first_line=first_line)

    async def end(self) -> None:
        self.channel.detach()
        await self.instance.kill()


class SelfTest:
    def __init__(self, launch: Launch, cache: Path, folder: Path) -> None:
        self._launch, self._cache, self._folder = launch, cache, folder
        self._guests: list[_Guest] = []
        self._doing, self._untested, self._interrupts = "", "", False

    async def run(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(_SECONDS):
                await self._steps()
        except (TorporError, OSError) as error:
            sys.exit(" ".join(f"{self._doing}: {str(error) or 'no answer'}".split()))
        finally:
            await asyncio.gather(*(guest.end() for guest in self._guests))
        return {"interrupts": self._interrupts, "untested": self._untested}

    async def _steps(self) -> None:
        self._doing = "boot"
        guest = await self._boot()
        self._expect("reading its memory use", guest.instance.usage().guest_bytes > 0, True)
        self._expect("vector registers across a signal", await guest.call("vectors"), "kept")
        self._expect("starting a server", await guest.call("serve", first_line=True), "listening")
        if self._launch.mounts:
            self._expect("writing to a volume", await guest.run("sh", "-c", f"echo kept > {_FILE}"), "")
            chown = f"import os; os.chown({_FILE!r}, -1, 456)"
            self._expect("chown on a volume", await guest.run("python3", "-c", chown, user="root"), "")
        await self._check(guest, 1)
        for count in (2, 3):
            self._doing = "save"
            (saved := self._folder / f"saved{count}").mkdir()
            await guest.instance.freeze()
            async with guest.channel.suspended():
                await guest.instance.save(saved)
            await guest.end()
            self._doing = "restore"
            await self._check(guest := await self._start(saved), count)
        self._doing = "fork"
        await self._check(await self._start(saved), 3)

    async def _boot(self) -> _Guest:
        """Boot with a volume, unless this host can have none on any build."""
        (volume := self._folder / "volume").mkdir()
        volume.chmod(0o777)
        quota.set_limit(ledger := self._folder / "ledger", 1 << 20)
        plain = self._launch
        try:
            if os.geteuid():
                with _as_unsupported():
                    owners.store(str(volume), 0, 0)
            self._launch = dataclasses.replace(plain, mounts=(Mount("test", volume, True, ledger),))
            return await self._start(None)
        except SetupError as error:
            if error.code != "volumes_unsupported":
                raise
            self._launch, self._untested = plain, error.message
            return await self._start(None)

    async def _start(self, saved: Path | None) -> _Guest:
        async def refuse(_: object) -> None:
            raise TorporError("the self-test takes no calls")

        instance = GvisorInstance(self._folder / secrets.token_hex(8), self._cache)
        self._guests.append(
            guest := _Guest(instance, Channel("", refuse, lambda _: guest.channel.close(died)))
        )
        died = TorporError("the guest died")
        await instance.prepare(self._launch)
        guest.channel.attach(instance.reader, instance.writer)
        await (instance.restore(saved) if saved else instance.boot())
        await guest.channel.greet(_CONFIG)
        return guest

    async def _check(self, guest: _Guest, count: int) -> None:
        async def answer() -> None:
            connection, _ = await asyncio.get_running_loop().sock_accept(guest.instance.gateway.tcp)
            with connection:
                connection.send(b"gateway")

        after, answering = self._doing, asyncio.ensure_future(answer())
        self._doing = f"a blocked server and the network after a {after}"
        try:
            said = await guest.call("ask")
        finally:
            answering.cancel()
        self._expect(self._doing, said.split()[::2] == [str(count), "gateway"] or said, True)
        self._interrupts |= said.split()[1] != "0"
        if self._launch.mounts:
            show = f"import os; s = os.stat({_FILE!r}); print(s.st_uid == os.getuid(), s.st_gid, s.st_size)"
            self._expect(
                f"a volume's owners after a {after}", await guest.run("python3", "-c", show), "True 456 5"
            )

    def _expect(self, what: str, found: object, wanted: object) -> None:
        self._doing = what
        if found != wanted:
            raise TorporError(f"got {str(found)[-300:]!r}")


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"volumes need extended attributes on the disk of TORPOR_HOME ({error.strerror})"
        raise SetupError(message, code="volumes_unsupported") from error

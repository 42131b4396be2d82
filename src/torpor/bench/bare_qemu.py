"""QEMU alone, for the baselines: Torpor's machine, guest and way of saving, with no daemon and no jail."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import time
from pathlib import Path

from torpor import config, durable, toolchain
from torpor.channel import Channel, Stream
from torpor.runtime.base import DETAILS, Launch
from torpor.runtime.microvm import jail, saving, starting
from torpor.runtime.microvm.json_pipe import JsonPipe
from torpor.runtime.microvm.machine import Machine
from torpor.toolchain import qemu

_SECONDS = 300


async def _no_calls(stream: Stream) -> None:
    pass


def _spawn(folder: Path, machine: Machine, program: Path, stack: contextlib.ExitStack) -> tuple[int, int]:
    """QEMU's pid, and the channel."""
    channel, files = socket.socketpair(), socket.socketpair()
    network = socket.socketpair(type=socket.SOCK_DGRAM)
    for each in (*channel, *files, *network):
        stack.enter_context(each)
    channel[0].setblocking(False)
    given = {0: channel[1], 1: channel[1], jail.FILES: files[1], jail.NETWORK: network[1]}
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, end.fileno(), n) for n, end in given.items()]
    actions.append((os.POSIX_SPAWN_OPEN, jail.CONSOLE, os.devnull, os.O_WRONLY, 0))
    for number, (name, writable) in enumerate(machine.disks, jail.FIRST_DISK):
        mode = os.O_RDWR if writable else os.O_RDONLY
        actions.append((os.POSIX_SPAWN_OPEN, number, str(folder / name), mode, 0))
    _, *arguments = machine.arguments(boot=False, program=str(program), run=str(folder / "run"))
    argv = [*map(str, qemu.command(program, qemu.QEMU)), *arguments]
    pid = os.posix_spawn(argv[0], argv, {}, file_actions=actions)
    stack.callback(os.waitpid, pid, 0)
    stack.callback(os.kill, pid, signal.SIGKILL)
    return pid, channel[0].fileno()


async def cycle(checkpoint: Path, scratch: Path, sandbox_id: str) -> tuple[float, float]:
    """Time a restore up to the guest agent's first reply, and a save with its flush and hash, in ms."""
    machine = Machine.model_validate_json((checkpoint / DETAILS).read_bytes())
    program, image = qemu.ensure_qemu(config.cache()).path, toolchain.ensure_base(config.cache()).path
    folder, saved = scratch / "qemu", scratch / "qemu/saved"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        starting.lay_out(folder, Launch(program, image, Path(), Path(), 0, 0, 0))
        saved.mkdir()
        for name in ("monitor", "steward"):  # or a line would seem to have ended before QEMU opens it
            stack.callback(os.close, os.open(folder / f"run/{name}.out", os.O_RDWR))
        monitor, vm_init = (
            stack.enter_context(contextlib.closing(JsonPipe(folder / "run" / name)))
            for name in ("monitor", "steward")
        )
        began = time.perf_counter()
        starting.for_restore(folder, checkpoint)
        pid, stream = _spawn(folder, machine, program, stack)
        await monitor.call("qmp_capabilities", _SECONDS)
        await starting.load(machine, monitor, pid, checkpoint, _SECONDS, str(folder / "run"))
        await vm_init.call("thaw", _SECONDS, time=time.time_ns(), seed=os.urandom(32).hex())
        channel = Channel("", _no_calls, lambda _: None)
        channel.attach(stream, stream)
        stack.callback(channel.detach)
        async with asyncio.timeout(_SECONDS):
            await channel.greet({"id": sandbox_id, "env": {}})
            await channel.call("ping")
        restored = time.perf_counter()
        await vm_init.call("freeze", _SECONDS)
        await monitor.call("stop", _SECONDS)
        await saving.save(machine, monitor, pid, folder, saved, str(folder / "run"))
        for path in saved.iterdir():
            if not ((checkpoint / path.name).exists() and path.samefile(checkpoint / path.name)):
                durable.sync(path)
                durable.digest(path)
        durable.sync(saved)
        return (restored - began) * 1000, (time.perf_counter() - restored) * 1000

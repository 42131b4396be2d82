"""The guest agent's entry point: sets up the file system, loads the methods and opens the channel."""

from __future__ import annotations

import asyncio
import importlib
import os
import signal

from . import local_server, methods, system
from .agent import agent
from .host_pipe import HostPipe
from .spawner_client import spawner


def _child_changed() -> None:
    agent.reap()
    spawner.resume()


async def _run(reader: int, writer: int) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, _child_changed)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, lambda: None)  # a stray `kill` must not end the sandbox
    for file in sorted(os.listdir(methods.__path__[0])):
        if file.endswith(".py") and file != "__init__.py":
            importlib.import_module(f"{methods.__name__}.{file.removesuffix('.py')}")
    local_server.listen()
    spawner.start()
    for hook in agent.boot_hooks:
        await hook()
    spawner.wait_until_ready()  # or each guest that is restored from this boot would finish starting it
    system.trim_memory()
    HostPipe(agent, reader, writer)
    await loop.create_future()


def main() -> None:
    os.umask(0o022)
    # Nothing that the guest agent starts or prints may reach the channel.
    reader, writer = os.dup(0), os.dup(1)
    null = os.open("/dev/null", os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
    for descriptor in (reader, writer, 2):
        os.set_blocking(descriptor, False)
    system.rename_process()
    system.enter_overlay(copy_libc=os.environ.pop("TORPOR_COPY_LIBC", "") == "1")
    if cores := os.environ.pop("TORPOR_CORES", None):
        system.show_cores(int(cores))
    asyncio.run(_run(reader, writer))

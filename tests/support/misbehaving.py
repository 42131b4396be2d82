"""A host in the test's own process, and ways to make its agents and runtimes misbehave."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

from support.homes import Home, descendants
from torpor import config
from torpor.channel import Channel
from torpor.core.lifecycle import creating
from torpor.core.lifecycle.startup import open_host
from torpor.features import registry
from torpor.features.processes import commands


@contextlib.asynccontextmanager
async def own_host(like, clock=None, **env):
    """A test that hangs inside this fails."""
    with Home(like=like, **{"TORPOR_POOL_SIZE": "0", "TORPOR_AUTOSAVE": "1h", **env}) as home:
        async with (
            open_host(home.path, config.cache(), registry.features(), clock) as host,
            asyncio.timeout(60),
        ):
            yield home, host


async def create(host, ttl=None, **settings):
    return await creating.create(host, creating.CreateRequest("default", settings, ttl=ttl))


async def run(host, record, command):
    """The command's output."""
    items = [item async for item in commands.run(host, record, commands.Command(command=command))]
    return b"".join(item.data for item in items if isinstance(item, commands.Chunk)).decode()


async def eventually(probe):
    """`own_host` bounds the wait."""
    while not await probe():
        await asyncio.sleep(0.02)


async def reaches(host, record, **values):
    async def probe():
        found = await host.find("default", record.id)
        return all(getattr(found, name) == value for name, value in values.items())

    await eventually(probe)


def silence(monkeypatch, record):
    """Its agent shakes hands, and then hears no call."""
    write = Channel._write
    monkeypatch.setattr(
        Channel, "_write", lambda self, frame: None if self.sandbox_id == record.id else write(self, frame)
    )


@contextlib.contextmanager
def wedged(home, host, record):
    """Its runtime answers nothing, and neither does its agent."""
    keeper = home.keepers()[host.slots.get(record.id).record.instance_id]
    (kernel,) = (
        pid
        for pid, name in descendants(keeper).items()
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox\0")
    )
    process = os.pidfd_open(kernel)
    try:
        signal.pidfd_send_signal(process, signal.SIGSTOP)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, signal.SIGCONT)
        os.close(process)

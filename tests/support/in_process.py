"""A host in the test's own process, where a test can patch its parts and set its clock."""

import asyncio
import contextlib

from support.fake_runtime import FakeRuntime, fake_toolchain
from support.homes import Home
from torpor import config
from torpor.core.lifecycle import creating
from torpor.core.lifecycle.startup import open_host
from torpor.features import registry
from torpor.features.processes import commands

_SECONDS = 60


@contextlib.asynccontextmanager
async def own_host(like, clock=None, **env):
    """Yields a new home, and a host with real guests. A test that hangs inside this fails."""
    with Home(like=like, **{"TORPOR_POOL_SIZE": "0", "TORPOR_AUTOSAVE": "1h", **env}) as home:
        async with (
            open_host(home.path, config.cache(), registry.features(), clock) as host,
            asyncio.timeout(_SECONDS),
        ):
            yield home, host


@contextlib.asynccontextmanager
async def fake_host(home, clock=None):
    """Yields a host on the fake runtime, in the `fake_home` fixture. A test that hangs inside this fails."""
    with fake_toolchain():
        async with (
            open_host(home.path, home.root, registry.features(), clock, runtimes=[FakeRuntime]) as host,
            asyncio.timeout(_SECONDS),
        ):
            yield host


async def create(host, ttl=None, **settings):
    return await creating.create(host, creating.CreateRequest("default", settings, ttl=ttl))


async def run(host, record, command):
    """The command's output."""
    items = [item async for item in commands.run(host, record, commands.Command(command=command))]
    return b"".join(item.data for item in items if isinstance(item, commands.Chunk)).decode()


async def eventually(probe):
    """Wait until `probe` gives a true value. The host's block bounds the wait."""
    while not await probe():
        await asyncio.sleep(0.02)


async def reaches(host, record, **values):
    async def probe():
        found = await host.find("default", record.id)
        return all(getattr(found, name) == value for name, value in values.items())

    await eventually(probe)

"""The pool knows of every guest that it has started."""

import asyncio
from pathlib import Path

from support.in_process import create, eventually, fake_host


async def test_a_guest_that_is_being_made_while_a_layer_is_forgotten_is_kept(fake_home, monkeypatch):
    monkeypatch.setenv("TORPOR_POOL_SIZE", "1")
    async with fake_host(fake_home) as host:
        made, make = [], host.pool._make

        async def forgetting(kind, build):
            await host.pool.forget(Path("another layer"))
            made.append(await make(kind, build))
            assert len(made) <= 2
            return made[-1]

        monkeypatch.setattr(host.pool, "_make", forgetting)
        await create(host)
        await eventually(lambda: asyncio.sleep(0, not host.pool.status().filling))
        status = host.pool.status()
        assert status.prepared + status.ready == len(made) == 2

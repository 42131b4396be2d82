"""Opening a host: compare the records with what runs, adopt the living guests and clean up the rest."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import sqlalchemy as sa

from torpor.core.clock import Clock
from torpor.core.guest import REST_HOLD, Guest
from torpor.core.hooks import failure_logged
from torpor.core.host import FeatureFactory, Host, RuntimeFactory, coded_errors, operation
from torpor.core.lifecycle import attaching, commits, launching, resting
from torpor.core.lifecycle.commits import Change, commit
from torpor.errors import TorporError, UnavailableError
from torpor.records import checkpoints, sandboxes
from torpor.records.sandboxes import SandboxRecord, State, Tier
from torpor.runtime.base import Instance
from torpor.runtime.registry import RUNTIMES

_GREETING_SECONDS = 20

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def open_host(
    home: Path,
    cache: Path,
    features: Sequence[FeatureFactory],
    clock: Clock | None = None,
    *,
    runtimes: Sequence[RuntimeFactory] = RUNTIMES,
) -> AsyncIterator[Host]:
    """Open the host of a home, which no other process may be using. Guests keep running after the block."""
    async with contextlib.AsyncExitStack() as stack:
        with coded_errors():
            host = Host(home, cache, features, clock or Clock(), runtimes)
            stack.callback(host.records.close)
            stack.callback(_release_guests, host)
            stack.push_async_callback(host.pool.empty)
            for feature in host.features:
                await feature.start()
                stack.push_async_callback(feature.close)
            stack.push_async_callback(_wind_down, host)
            await _sweep(host)
            await _adopt(host)
            for feature in host.features:
                await feature.started()
            await host.cluster.open()
        yield host


async def _wind_down(host: Host) -> None:
    await host.tasks.close()
    with contextlib.suppress(TorporError):
        await host.meter.beat()
    for slot, guest in host.slots.living():
        for feature in host.features:
            with failure_logged(feature):
                feature.detached(slot, guest)
        if slot.record.state is State.RUNNING:  # nobody would thaw it until the next daemon starts
            for reason in guest.holds:
                with contextlib.suppress(TorporError):
                    await guest.release(reason)


def _release_guests(host: Host) -> None:
    for _, guest in host.slots.living():
        guest.on_death = None
        guest.channel.close(UnavailableError("the daemon is stopping", code="daemon_stopping"))
        guest.instance.release()


async def _sweep(host: Host) -> None:
    here = host.cluster.holds() if host.cluster.shared else sa.true()

    def write(connection: sa.Connection) -> set[str]:
        commits.collect(host, connection, here)
        return set(connection.scalars(sa.select(checkpoints.table.c.id).where(here)))

    await asyncio.to_thread(host.checkpoints.sweep, kept := await host.records.write(write))
    host.ready.start(kept)


async def _adopt(host: Host) -> None:
    instances = {each.id: each for runtime in host.runtimes.values() for each in await runtime.adopt()}
    named = sandboxes.table.c.instance_id.is_not(None) & host.cluster.owns()
    for record in await host.records.read(lambda connection: sandboxes.where(connection, named)):
        locked = asyncio.Event()
        host.tasks.spawn(_adopt_one(host, record.id, instances.pop(record.instance_id or "", None), locked))
        await locked.wait()  # from here on, requests wait for this sandbox alone
    await asyncio.gather(*(orphan.kill() for orphan in instances.values()))


@operation
async def _adopt_one(host: Host, sandbox_id: str, instance: Instance | None, locked: asyncio.Event) -> None:
    try:
        async with host.slots.locked(sandbox_id) as slot:
            if instance is None:
                if slot.record.spec.recover and not slot.record.saved:
                    locked.set()  # a recovery takes time. Any other record is put right before it is read.
                await attaching.reconcile(host, slot)
                return
            guest = Guest(instance, host.clock)
            guest.use_channel(sandbox_id)
            await host.meter.adopt(sandbox_id, guest)
            attaching.attach(host, slot, guest)
            locked.set()
            if slot.record.state is not State.RUNNING:
                if not instance.frozen:
                    await commit(host, Change(slot, None, saved=False))
                await guest.hold(REST_HOLD)
                if not slot.record.saved:
                    resting.save_later(host, sandbox_id)
            elif not await _answers(host, slot.record, guest):
                # A crash in the middle of a freeze leaves no way to tell whether it happened.
                log.warning("sandbox %s is silent, and goes on from a checkpoint", sandbox_id)
                await resting.rest(
                    host, slot, State.SLEEPING, tier=Tier.DISK, migrating=True, data={"why": "silent"}
                )
    finally:
        locked.set()


async def _answers(host: Host, record: SandboxRecord, guest: Guest) -> bool:
    await guest.release(REST_HOLD)
    try:
        await guest.greet(await launching.config_of(host, record), _GREETING_SECONDS)
    except UnavailableError as error:
        return error.code != "agent_silent"
    return True

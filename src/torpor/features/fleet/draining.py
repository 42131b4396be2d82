"""Draining a host: migrating every sandbox off it, with its processes alive."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections import Counter

import sqlalchemy as sa

from torpor.core.lifecycle import resting
from torpor.errors import ConflictError, TorporError, UnavailableError
from torpor.features.fleet import placement
from torpor.features.fleet.feature import Fleet
from torpor.features.fleet.placement import Needs
from torpor.records import hosts, sandboxes
from torpor.records.hosts import HostState
from torpor.records.sandboxes import SandboxRecord, State

_AT_ONCE = 4

log = logging.getLogger(__name__)


async def drain(fleet: Fleet, *, living_only: bool = False) -> tuple[dict[str, str], dict[str, TorporError]]:
    """Migrate this host's sandboxes. Returns where each went, and why each of the others stays."""
    host, turns, spent = fleet.host, asyncio.Semaphore(_AT_ONCE), Counter[str]()
    went: dict[str, str] = {}
    stay: dict[str, TorporError] = {}

    def plan(connection: sa.Connection, record: SandboxRecord) -> tuple[Needs, list[hosts.HostRecord]]:
        needs = Needs.to_run_all(connection, moving := placement.companions(connection, record))
        if needs.volume_host == host.name:
            whose = "its group" if record.group_id else "it"
            raise ConflictError(f"{whose} has a volume or a mount on this host", code="volume_here")
        if all(each.state is not State.RUNNING for each in moving):
            needs = dataclasses.replace(needs, memory=0, volume_host=None)
        return needs, placement.candidates(connection, needs, [host.name])

    async def move(record: SandboxRecord) -> None:
        try:
            async with turns:
                needs, others = await host.records.read(lambda connection: plan(connection, record))
                if (target := needs.best(others, spent)) is None:
                    message = "no other host has room for it, its runtime and a processor that fits"
                    raise UnavailableError(message, code="no_capacity")
                spent[target.name] += needs.memory or 1 << 20
                moved = await fleet.migration.hand_over(record.id, target.name, wake=True)
                went.update(dict.fromkeys(moved, target.name))
        except TorporError as error:
            if error.code not in ("sandbox_terminated", "sandbox_moved"):
                stay[record.id] = error

    await fleet.set_state(HostState.DRAINING)
    here = host.cluster.owns(), hosts.UNENDED
    living = sandboxes.table.c.instance_id.is_not(None)
    while fleet.lease.state is HostState.DRAINING:
        # Again and again, since a create or a move may have been on its way here.
        found = await host.records.read(
            lambda c: sandboxes.where(c, *here, living if living_only else sa.true())
        )
        # One member stands for its group. If that stays, the next round finds the same for the next one.
        if left := list({each.group_id or each.id: each for each in found if each.id not in stay}.values()):
            await asyncio.gather(*map(move, sorted(left, key=lambda record: record.instance_id is None)))
        elif host.pool.starting:
            await asyncio.sleep(0.2)
        else:
            break
    await host.pool.empty()
    return went, stay


async def leave(fleet: Fleet) -> None:
    """Drain the host before its daemon stops. What cannot migrate is saved, and runs when a host has room.

    Those that rest on disk are in shared storage already, and are reassigned once the lease is released.
    """
    fleet.leaving = True
    with contextlib.suppress(TimeoutError, TorporError):
        async with asyncio.timeout(fleet.settings.drain_time):
            for sandbox_id, error in (await drain(fleet, living_only=True))[1].items():
                log.warning("sandbox %s cannot move, and is put to sleep: %s", sandbox_id, error.message)
                with contextlib.suppress(TorporError):
                    await resting.put_away(fleet.host, sandbox_id)

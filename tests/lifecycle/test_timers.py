"""`wake_after` and `ttl` fall due on time, whatever becomes of other sandboxes' timers."""

import asyncio
import dataclasses

from support import homes
from support.in_process import create, eventually, fake_host, own_host, reaches, run

from torpor.core.clock import Clock
from torpor.core.ids import new_id
from torpor.core.lifecycle import launching, resting
from torpor.core.lifecycle.commits import Change, commit
from torpor.features.limits.quotas import Quotas
from torpor.records import sandboxes
from torpor.records.sandboxes import State, Tier


class SteppedClock(Clock):
    """It stands still, so nothing is retried until the test says so."""

    moment = Clock().now()

    def now(self):
        return self.moment

    async def wait(self, event, until):
        while not event.is_set() and self.moment < until:
            await asyncio.sleep(0.01)


async def overdue_copies(host, record, count, project="default"):
    """Of a sandbox that sleeps on disk. Returns once the daemon has heard of them."""
    values = {"project_id": project, "wake_at": host.clock.now() - 1}
    copies = [dataclasses.replace(record, id=new_id("sb"), **values) for _ in range(count)]
    for copy in await host.records.write(lambda c: [sandboxes.insert(c, each) for each in copies]):
        for feature in host.features:
            feature.after_commit(None, copy)
    return copies


def failures(caplog):
    return {each.args[1] for each in caplog.records if "will be retried" in each.msg}


async def test_wakes_past_a_quota_restore_nothing_and_delay_nobody(fake_home, monkeypatch, caplog):
    async with fake_host(fake_home, SteppedClock()) as host:
        sleeper, expiring = await create(host), await create(host, ttl=2)
        sleeper = await resting.sleep(host, sleeper.id, tier=Tier.DISK, wake_after=2)
        restored, restore = [], launching._restore
        monkeypatch.setattr(
            launching, "_restore", lambda h, r, *rest: restored.append(r.id) or restore(h, r, *rest)
        )
        await host.records.write(lambda c: host.use(Quotas).set(c, "full", {"running": 0}))
        copies = await overdue_copies(host, sleeper, 40, "full")
        await eventually(lambda: asyncio.sleep(0, len(failures(caplog)) >= 16))
        assert restored == []

        host.clock.moment += 2
        await reaches(host, expiring, state=State.TERMINATED)
        await reaches(host, sleeper, state=State.RUNNING)
        assert restored == [sleeper.id]

        await host.records.write(lambda c: host.use(Quotas).set(c, "full", {"running": 1}))
        await eventually(lambda: asyncio.sleep(0, failures(caplog) == {each.id for each in copies}))
        host.clock.moment += 10
        await eventually(lambda: asyncio.sleep(0, any(s.id != sleeper.id for s, _ in host.slots.living())))


async def test_wakes_that_hang_delay_no_ttl_and_give_up_their_places(fake_home, monkeypatch):
    async with fake_host(fake_home, SteppedClock()) as host:
        sleeper, expiring = await create(host), await create(host, ttl=1)
        sleeper = await resting.sleep(host, sleeper.id, tier=Tier.DISK, wake_after=1)
        hanging, over, restore = [], asyncio.Event(), launching._restore

        async def hang(host, record, *rest):
            if record.id == sleeper.id:
                return await restore(host, record, *rest)
            hanging.append(record.id)
            await over.wait()
            raise OSError("it never started")

        monkeypatch.setattr(launching, "_restore", hang)
        try:
            await overdue_copies(host, sleeper, 16)
            await eventually(lambda: asyncio.sleep(0, len(hanging) == 16))
            host.clock.moment += 1
            await reaches(host, expiring, state=State.TERMINATED)
            host.clock.moment += 30
            await reaches(host, sleeper, state=State.RUNNING)
        finally:
            over.set()


async def test_a_timer_wakes_a_saved_sandbox_whose_guest_has_just_died(shared_home):
    async with own_host(shared_home) as (home, host):
        record = await create(host)
        await run(host, record, "echo kept > notes")
        record = await resting.sleep(host, record.id)
        async with host.slots.locked(record.id) as slot:  # so that the wake comes before the burial
            await commit(host, Change(slot, None, wake_at=1))
            await eventually(lambda: asyncio.sleep(0, slot.users > 1))
            homes.kill(home.keepers()[record.instance_id])
            await eventually(lambda: asyncio.sleep(0, slot.guest.death))
        await reaches(host, record, wake_at=None)
        assert await run(host, record, "cat notes") == "kept\n"

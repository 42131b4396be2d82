"""A guest that does not answer holds up nobody for good, and can always be terminated."""

import asyncio
import contextlib
import dataclasses
from unittest import mock

import pytest
from support.hangs import silence, wedged
from support.in_process import create, own_host, reaches, run
from support.waiting import refused

from torpor.core import waits
from torpor.core.clock import Clock
from torpor.core.lifecycle import ending, history, resting, stopping, updating
from torpor.features.files import guest_files
from torpor.features.limits.silence import SilenceDetector
from torpor.features.timers import run_timeout
from torpor.features.volumes import store
from torpor.records.sandboxes import State, Tier


@pytest.fixture
def impatient(monkeypatch):
    """Deadlines are short inside the block, where nothing is expected to answer."""

    @contextlib.contextmanager
    def block():
        with monkeypatch.context() as patch:
            patch.setattr(waits, "ANSWER_SECONDS", 1)
            patch.setattr(waits, "UNPACKING_SECONDS", 1)
            yield patch

    return block


async def test_an_agent_that_shakes_hands_and_says_no_more(shared_home, impatient):
    async with own_host(shared_home) as (home, host):
        await store.create(host, "default", "data")
        record = await create(host, volumes={"/data": "data"})
        await run(host, record, "echo kept > notes")
        await resting.pause(host, record.id, tier=Tier.DISK)
        with impatient() as patch, refused("agent_silent"):
            silence(patch, record)
            await resting.resume(host, record.id)
        assert not home.keepers()
        assert (await resting.resume(host, record.id)).state is State.RUNNING
        assert await run(host, record, "cat notes") == "kept\n"

        record = await create(host)
        await stopping.stop(host, record.id)
        with impatient() as patch, refused("agent_silent"):
            silence(patch, record)
            await stopping.start(host, record.id)
        await stopping.start(host, record.id)
        assert await run(host, record, "echo again") == "again\n"


async def test_a_runtime_that_hangs_fails_each_call_and_loses_nothing(shared_home, impatient):
    async with own_host(shared_home) as (home, host):
        record = await create(host)
        await run(host, record, "echo kept > notes")
        with wedged(home, host, record), impatient():
            for call in (
                updating.update(host, record.id, {"env": {"A": "b"}}),
                guest_files.stat(host, record.id, "notes"),
                stopping.stop(host, record.id),
                resting.pause(host, record.id),
            ):
                with refused("agent_silent"):
                    await call
        assert await run(host, record, "cat notes") == "kept\n"
        await resting.pause(host, record.id, tier=Tier.DISK)


async def test_a_quiet_command_and_a_pause_are_no_silence(shared_home, monkeypatch):
    async with own_host(shared_home) as (_, host):
        record = await create(host)
        monkeypatch.setattr(waits, "ANSWER_SECONDS", 3)
        quiet = asyncio.ensure_future(run(host, record, "sleep 7; echo done"))
        await asyncio.sleep(0.5)
        async with host.slots.get(record.id).guest.held():
            await asyncio.sleep(3.2)
        assert await quiet == "done\n"


async def test_terminate_and_ttl_cut_short_what_waits_for_a_guest(shared_home, monkeypatch):
    monkeypatch.setattr(waits, "TERMINATE_SECONDS", 0.5)
    async with own_host(shared_home) as (home, host):
        starting, saving, expiring = [await create(host) for _ in range(3)]
        await stopping.stop(host, starting.id)
        silence(monkeypatch, starting)
        await updating.update(host, expiring.id, {"ttl": 1})
        await host.slots.get(saving.id).guest.hold("test")
        with wedged(home, host, saving), wedged(home, host, expiring):
            stuck = [
                *(stopping.start(host, starting.id) for _ in range(3)),
                resting.pause(host, expiring.id),
                history.checkpoint(host, saving.id, memory=False),
            ]
            stuck = asyncio.gather(*stuck, return_exceptions=True)
            await asyncio.sleep(0.1)
            await asyncio.gather(*(ending.terminate(host, each.id) for each in (starting, saving)))
            await reaches(host, expiring, state=State.TERMINATED)
            assert [error.code for error in await stuck] == ["sandbox_terminated"] * 5
            await updating.reconfigure(host, expiring.id)  # behind its termination
        assert not home.keepers()


async def test_terminate_waits_for_a_save_that_gets_on(tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "TERMINATE_SECONDS", 0.05)
    pending, rounds = waits.Waits(), 0
    with refused("sandbox_terminated"), (tmp_path / "pages").open("wb", 0) as file:
        async with asyncio.timeout(30), pending.interruptible(tmp_path):
            cutting = asyncio.ensure_future(pending.cut_short(certain=True))
            for rounds in range(1, 101):
                file.write(bytes(1 << 20) if rounds <= 20 else b"trickle")
                await asyncio.sleep(0.01)
    cutting.cancel()
    assert rounds > 20


async def test_terminate_waits_for_a_small_save_that_follows_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "TERMINATE_SECONDS", 0.05)
    pending, cutting = waits.Waits(), None
    monkeypatch.setattr(pending, "_written", measure := mock.Mock(wraps=pending._written))
    for name, size in (("large", 8), ("small", 2)):
        (folder := tmp_path / name).mkdir()
        async with pending.interruptible(folder):
            (folder / "pages").write_bytes(bytes(size << 20))
            if cutting is None:
                cutting = asyncio.ensure_future(pending.cut_short(certain=True))
                await asyncio.sleep(0)
            else:
                async with asyncio.timeout(30):
                    while measure.call_count < 2:  # until the first grace period has been judged
                        await asyncio.sleep(0.001)
                assert not pending.is_cut
    cutting.cancel()


async def test_a_timeout_that_runs_out_during_a_slow_pause_loses_nothing(shared_home, monkeypatch):
    """gVisor writes nothing for a long time while it goes through a great many files."""
    monkeypatch.setattr(waits, "TERMINATE_SECONDS", 0.05)
    async with own_host(shared_home) as (_, host):
        record = await create(host)
        await run(host, record, "echo kept > notes")
        slot, saving, go_on = host.slots.get(record.id), asyncio.Event(), asyncio.Event()
        save = slot.guest.instance.save

        async def slow_save(folder):
            saving.set()
            await go_on.wait()
            await save(folder)

        monkeypatch.setattr(slot.guest.instance, "save", slow_save)
        await run_timeout.renew(host, record.id, 1000)
        pausing = asyncio.ensure_future(resting.pause(host, record.id, tier=Tier.DISK))
        await saving.wait()
        monkeypatch.setattr(host.clock, "now", lambda: Clock().now() + 2000)
        host.use(run_timeout.RunTimeouts)._scheduler.poll_by()
        await asyncio.sleep(0.5)
        assert record.id in host.use(run_timeout.RunTimeouts)._scheduler._attempts
        go_on.set()
        assert (await pausing).state is State.PAUSED
        await resting.resume(host, record.id)
        assert await run(host, record, "cat notes") == "kept\n"


async def test_a_suspended_host_is_no_silence(shared_home, monkeypatch):
    async with own_host(shared_home) as (home, host):
        record, slept = await create(host), 0
        channel = host.slots.get(record.id).guest.channel
        monkeypatch.setattr(host.clock, "steady", lambda: Clock().steady() + slept)
        with wedged(home, host, record):  # so that each suspension finds a ping unanswered
            waiting = asyncio.ensure_future(run(host, record, "echo done"))
            for _ in range(4):
                slept += 3600
                channel.sent.set()
                await asyncio.sleep(0.25)
        assert await waiting == "done\n"


async def test_a_thaw_that_hangs_is_silence(shared_home, impatient):
    async with own_host(shared_home) as (_, host):
        record, go_on = await create(host), asyncio.Event()
        guest = host.slots.get(record.id).guest
        thaw = guest.instance.thaw

        async def late_thaw():
            await go_on.wait()
            await thaw()

        await guest.hold("test")
        with impatient() as patch:
            patch.setattr(guest.instance, "thaw", late_thaw)
            with refused("agent_silent"):
                await guest.release("test")
            with refused("agent_silent"):
                await guest_files.stat(host, record.id, "/")
        go_on.set()
        assert await run(host, record, "echo thawed") == "thawed\n"


async def test_stop_waits_for_an_agent_that_reads_a_sparse_file(shared_home, monkeypatch):
    async with own_host(shared_home) as (_, host):
        record = await create(host)
        await run(host, record, "truncate -s 2G image")
        guest = host.slots.get(record.id).guest
        deadline = guest.deadline

        def brief(what, seconds=None):
            """A loaded machine may be slow to answer a ping, so that keeps its time."""
            return deadline(what, seconds if "files" in what else 30)

        monkeypatch.setattr(guest, "deadline", brief)
        monkeypatch.setattr(SilenceDetector, "check", lambda self: None)
        monkeypatch.setattr(waits, "ANSWER_SECONDS", 0.1)
        assert (await stopping.stop(host, record.id)).state is State.STOPPED


async def test_a_guest_that_is_short_of_cpu_gets_the_deadline_in_cpu_time(shared_home, impatient):
    """With 300 busy processes and `cpus=0.1`, an honest agent can take minutes to answer."""
    async with own_host(shared_home) as (home, host):
        record = await create(host)
        instance = host.slots.get(record.id).guest.instance
        usage = instance.usage()

        def computing(cpus):
            return lambda: dataclasses.replace(usage, cpu_seconds=cpus * host.clock.steady())

        with wedged(home, host, record), impatient() as patch:
            patch.setattr(instance, "usage", computing(0.1))
            calls = (
                guest_files.stat(host, record.id, "/"),
                updating.update(host, record.id, {"env": {"A": "b"}}),
            )
            waiting = [asyncio.ensure_future(call) for call in calls]
            await asyncio.sleep(2.5)
            assert not any(call.done() for call in waiting)
            patch.setattr(instance, "usage", computing(0.5))  # and now it has had more than enough
            for call in waiting:
                with refused("agent_silent"):
                    await call

"""What the daemon does out of a caller's sight: failures that nobody waits for, retries, and slow disks."""

import asyncio
import contextlib
import shutil
import threading
from pathlib import Path

import pytest
from support import homes
from support.homes import Home
from support.in_process import create, eventually, fake_host, own_host, reaches, run

from torpor import config
from torpor.core import event_limits
from torpor.core.host import operation
from torpor.core.lifecycle import ending, resting, stopping
from torpor.core.lifecycle.startup import open_host
from torpor.core.principal import Principal, Role
from torpor.e2b import tokens
from torpor.e2b.state import E2bState
from torpor.errors import UnavailableError
from torpor.features import registry
from torpor.features.processes.last_seen import LastSeen
from torpor.features.recovery.bodies import INLINE_BYTES, Bodies
from torpor.records.sandboxes import State, Tier
from torpor.runtime.enclosure import Enclosure


async def test_a_failure_is_logged_if_its_caller_has_gone(fake_home, caplog):
    @operation
    async def doomed(host, sandbox_id):
        begun.set()
        await left.wait()
        raise OSError("the disk caught fire")

    async with fake_host(fake_home) as host:
        begun, left = asyncio.Event(), asyncio.Event()
        caller = asyncio.ensure_future(doomed(host, "sb_left"))
        await begun.wait()
        caller.cancel()
        await asyncio.wait([caller])
        left.set()
        with pytest.raises(OSError, match="fire"):
            await doomed(host, "sb_waited")
        await eventually(lambda: asyncio.sleep(0, not host.tasks.busy))
    assert [each for each in caplog.messages if "fire" in each] == [
        "doomed of sandbox sb_left failed: the disk caught fire"
    ]


async def test_a_transaction_that_is_run_again_writes_the_same(shared_home, monkeypatch):
    async with own_host(shared_home) as (_, host):
        commit = host.records._commit

        def twice(work):
            def undone(connection):
                work(connection)
                raise UnavailableError("try again")

            with pytest.raises(UnavailableError):
                commit(undone)
            return commit(work)

        monkeypatch.setattr(host.records, "_commit", twice)
        record = await create(host)
        await run(host, record, "echo seen")
        record = await resting.pause(host, record.id)
        assert (await host.use(LastSeen).of(record)).at is not None
        kinds = [event.kind for event in await host.events.page("default", record.id, 0, 100)]
        assert (kinds.count("created"), kinds.count("paused")) == (1, 1)


async def test_a_transaction_that_is_undone_leaves_nothing_in_memory(fake_home, monkeypatch):
    async with fake_host(fake_home) as host:
        record, memory, calls = await create(host), E2bState(), []

        async def undo(work):
            def undone(connection):
                work(connection)
                raise UnavailableError("try again")

            with contextlib.suppress(UnavailableError):
                await host.records.write(undone)

        await undo(
            lambda c: tokens.note_holder(host, memory, c, record, Principal("default", Role.AGENT, "a"))
        )
        assert memory.pruned_at == 0

        async def call(receipt):
            calls.append(await undo(lambda connection: receipt(connection, "undone")))
            return "answer"

        answers = [await host.receipts.once("default", "key", "call", str, call) for _ in range(2)]
        assert (answers, len(calls)) == (["answer"] * 2, 1)

        def add(connection, size):
            host.events.add(connection, "default", record.id, "asked", {"text": "x" * size})

        monkeypatch.setattr(event_limits, "KEPT_BYTES", 1000)
        await host.records.write(lambda connection: add(connection, 1_000_000))
        await undo(lambda connection: add(connection, 100_000))
        await host.records.write(lambda connection: add(connection, 100_000))
        assert "events_dropped" in [each.kind for each in await host.events.page("default", record.id, 0, 99)]


async def test_no_spooled_body_is_removed_on_the_event_loop(tmp_path, monkeypatch):
    threads, unlink = [], Path.unlink

    def watched(path, **options):
        threads.append(threading.current_thread())
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", watched)
    async with Bodies(tmp_path).spool() as spool:
        await spool.add(bytes(INLINE_BYTES + 1))
    assert threads and threading.current_thread() not in threads and not list(tmp_path.iterdir())


async def test_no_tree_is_removed_on_the_event_loop(shared_home, monkeypatch):
    async with own_host(shared_home) as (_, host):
        threads, rmtree = {}, shutil.rmtree

        def watched(path, **options):
            threads[path] = threading.current_thread()
            rmtree(path, **options)

        with monkeypatch.context() as patch:
            patch.setattr(shutil, "rmtree", watched)
            record = await create(host, disk_mb=777)  # which no booted checkpoint has
            await resting.pause(host, record.id, tier=Tier.DISK)
            await stopping.stop(host, record.id)
            await ending.terminate(host, record.id)
        assert any(path.parent.name == "booted" and path.name.startswith(".staged") for path in threads)
        assert [path for path, thread in threads.items() if thread is threading.current_thread()] == []


async def test_a_new_daemon_knows_of_dead_guests_before_it_answers(shared_home):
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home:
        async with open_host(home.path, config.cache(), registry.features()) as host:
            record = await create(host)
        homes.kill(home.keepers()[record.instance_id])
        async with open_host(home.path, config.cache(), registry.features()) as host:
            assert (await host.find("default", record.id)).state is State.FAILED


async def test_a_notification_that_fails_stops_neither_the_move_nor_other_features(
    shared_home, monkeypatch, caplog
):
    async with own_host(shared_home) as (_, host):
        (first, *_, last), heard = host.features, []
        for hook in ("after_commit", "attached", "detached", "before_rest"):
            monkeypatch.setattr(first, hook, lambda *_: 1 / 0)
        monkeypatch.setattr(last, "after_commit", lambda before, after: heard.append(after.state))
        record = await create(host)
        await resting.pause(host, record.id, tier=Tier.DISK)
        assert heard == [State.RUNNING, State.PAUSED] and not host.slots.living()
    assert caplog.text.count(f"a hook of {type(first).__name__} failed") == 5


async def test_a_sandbox_migrates_only_until_somebody_decides_otherwise(shared_home):
    async with own_host(shared_home) as (_, host):
        record = await create(host)
        async with host.slots.locked(record.id) as slot:  # which keeps the timer from waking it
            for state, wake_at, migrating in [
                (State.SLEEPING, 0, True),
                (State.SLEEPING, 1e12, False),
                (State.PAUSED, None, False),
            ]:
                assert (await resting.rest(host, slot, State.SLEEPING, migrating=True)).migrating
                assert (await resting.rest(host, slot, state, wake_at=wake_at)).migrating == migrating
            await resting.rest(host, slot, State.SLEEPING, migrating=True)
        await reaches(host, record, state=State.RUNNING, migrating=False)


async def test_a_guest_that_dies_as_it_is_adopted_does_not_stop_the_daemon(shared_home, monkeypatch):
    """A guest that a crashed daemon had not yet kept is ending just as the next daemon starts."""
    launch = Enclosure._launch

    async def launch_too_late(enclosure, *arguments):
        homes.kill(enclosure.keeper)
        return await launch(enclosure, *arguments)

    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home:
        async with open_host(home.path, config.cache(), registry.features()) as host:
            record = await create(host)
        monkeypatch.setattr(Enclosure, "_launch", launch_too_late)
        async with open_host(home.path, config.cache(), registry.features()) as host:
            assert (await host.find("default", record.id)).state is State.FAILED
        assert not any(home.path.glob("instances/*/*"))

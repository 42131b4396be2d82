"""What the daemon does out of a caller's sight: failures that nobody waits for, retries, and slow disks."""

import asyncio
import shutil
import threading

import pytest
from support import homes
from support.homes import Home
from support.misbehaving import create, eventually, own_host, run

from torpor import config
from torpor.core import ending, resting, stopping
from torpor.core.features.glimpses import Glimpses
from torpor.core.host import operation
from torpor.core.startup import open_host
from torpor.errors import UnavailableError
from torpor.records.sandboxes import State, Tier


async def test_a_failure_is_logged_if_its_caller_has_gone(shared_home, caplog):
    @operation
    async def doomed(host, sandbox_id):
        begun.set()
        await left.wait()
        raise OSError("the disk caught fire")

    async with own_host(shared_home) as (_, host):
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
        assert (await host.use(Glimpses).of(record)).at is not None
        kinds = [event.kind for event in await host.events.page("default", record.id, 0, 100)]
        assert (kinds.count("created"), kinds.count("paused")) == (1, 1)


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
        async with open_host(home.path, config.cache()) as host:
            record = await create(host)
        homes.kill(home.keepers()[record.instance_id])
        async with open_host(home.path, config.cache()) as host:
            assert (await host.find("default", record.id)).state is State.FAILED

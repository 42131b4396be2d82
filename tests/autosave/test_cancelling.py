"""A background save, or a backup, whose task is cancelled while its shielded part goes on."""

import asyncio
import threading

from support.in_process import create, eventually, own_host, run

from torpor.checkpoints.segments.writer import Writer
from torpor.features.autosave.feature import Autosave
from torpor.features.backup.preparing import prepared
from torpor.features.volumes import store


async def test_a_save_that_is_cancelled_as_it_is_sealed_is_still_recorded(shared_home, monkeypatch, caplog):
    sealing, cancelled, finish = threading.Event(), threading.Event(), Writer.finish

    def late_finish(writer, used):
        sealing.set()
        cancelled.wait(30)
        finish(writer, used)

    monkeypatch.setattr(Writer, "finish", late_finish)
    async with own_host(shared_home) as (_, host):
        record, autosave = await create(host), host.use(Autosave)
        await run(host, record, "echo kept > note")
        request = asyncio.create_task(autosave.save_now(record.id))
        assert await asyncio.to_thread(sealing.wait, 30)
        autosave._end(record.id)
        await asyncio.sleep(0.1)  # for the save to unwind as far as it will
        cancelled.set()
        await request
        await eventually(lambda: asyncio.sleep(0, not host.tasks.busy))
        assert (await host.find("default", record.id)).autosave_id
    assert not [each for each in caplog.records if each.levelname == "ERROR"]


async def test_a_backup_that_is_cancelled_as_it_freezes_a_writer_thaws_it(shared_home, monkeypatch):
    async def back_up():
        async with prepared(host):
            await asyncio.Event().wait()

    async def late_freeze():
        backup.cancel()
        await asyncio.sleep(0.1)
        await freeze()

    async with own_host(shared_home) as (_, host):
        await store.create(host, "default", "data")
        record = await create(host, volumes={"/data": "data"})
        guest = host.slots.get(record.id).guest
        freeze = guest.instance.freeze
        monkeypatch.setattr(guest.instance, "freeze", late_freeze)
        backup = asyncio.create_task(back_up())
        await asyncio.wait([backup])
        await eventually(lambda: asyncio.sleep(0, not host.tasks.busy))
        assert backup.cancelled() and not guest._holds
        assert await run(host, record, "echo thawed") == "thawed\n"

"""What the core asks of its records, on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import dataclasses
import secrets
import signal

import pytest
import sqlalchemy as sa
from support.threads import Threads
from support.waiting import refused

from torpor import plugins
from torpor.core.clock import Clock
from torpor.core.events import Events
from torpor.features.approvals import pruning
from torpor.records import checkpoints, hosts, listing, quotas, sandboxes
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.database import LocalRecords, after_commit
from torpor.records.events import Filter
from torpor.records.hosts import HostRecord, HostState
from torpor.records.postgres import SharedRecords
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.schema import metadata
from torpor.records.spec import GuestBuild, Spec

pytestmark = pytest.mark.slow

DIGESTS = dict.fromkeys(("program", "image", "interpreter", "agent"), "0" * 64)
BUILD = GuestBuild(runtime="gvisor", cores=1, disk_mb=16, image_config={}, **DIGESTS)


def sandbox(sandbox_id, **values):
    return SandboxRecord(sandbox_id, "default", "a", Spec(), BUILD, 1.5, 1.5, **values)


@pytest.fixture
def url(services):
    services[0].query(f"CREATE DATABASE {(name := 'd' + secrets.token_hex(6))}")
    return services[0].url(name)


@pytest.fixture
def join(url):
    with contextlib.ExitStack() as stack:

        async def joined(name):
            records = stack.enter_context(contextlib.closing(SharedRecords(url, name, 60)))
            own = HostRecord(name, name, 1, HostState.UP, "", None, "", [], [], lease_left=60)
            await records.lease_transaction(lambda connection: hosts.put(connection, own))
            records.epoch = 1
            return records

        yield joined


@pytest.fixture(params=["sqlite", "postgresql"])
async def pair(request, tmp_path, join):
    """Two writers of the same records."""
    if request.param == "postgresql":
        yield await join("a"), await join("b")
        return
    with (
        contextlib.closing(LocalRecords(tmp_path / "db")) as one,
        contextlib.closing(LocalRecords(tmp_path / "db")) as two,
    ):
        yield one, two


async def test_the_migrations_make_every_table_and_column(pair):
    plugins.modules("torpor.records")

    def columns(connection):
        found = sa.inspect(connection)
        return {name: {column["name"] for column in found.get_columns(name)} for name in metadata.tables}

    assert await pair[0].read(columns) == {
        name: set(table.c.keys()) for name, table in metadata.tables.items()
    }


async def test_a_row_comes_back_as_written_and_a_stale_epoch_is_refused(pair):
    made = await pair[0].write(lambda c: sandboxes.insert(c, sandbox("one", labels={"é": "😀"})))
    page = await pair[1].read(
        lambda c: listing.page(c, "default", states=list(State), labels={"é": "😀"}, limit=9)
    )
    assert page == [made]
    await pair[1].write(lambda c: sandboxes.update(c, made, reason="a guest's \0 words"))
    with refused("stale_epoch"):
        await pair[0].write(lambda c: sandboxes.update(c, made, state=State.PAUSED))


async def test_the_tree_of_checkpoints_closes_over_a_removed_one(pair):
    root = CheckpointRecord(
        "p", "default", "one", None, None, CheckpointKind.MANUAL, True, 1 << 40, "", Spec(), BUILD, 1
    )

    def write(connection):
        record = sandboxes.insert(connection, sandbox("one", checkpoint_id="r"))
        for name, parent, kind in (
            ("p", None, CheckpointKind.MANUAL),
            ("q", "p", CheckpointKind.PAUSE),
            ("r", "q", CheckpointKind.PAUSE),
        ):
            checkpoints.insert(connection, dataclasses.replace(root, id=name, parent_id=parent, kind=kind))
        assert [each.id for each in checkpoints.unneeded(connection, sa.true())] == ["q"]
        checkpoints.remove(connection, "q", 2)
        return [(each.id, each.parent_id) for each in checkpoints.history(connection, record)]

    assert await pair[0].write(write) == [("p", None), ("r", "p")]


async def test_a_flood_of_events_pushes_out_only_its_own_kind(pair):
    trail = Events(pair[0], Clock())

    def flood(connection):
        trail.add(connection, "default", "other", "asked")
        trail.add(connection, "default", "one", "egress_denied")
        for number in range(400):
            trail.add(connection, "default", "one", "asked", {"number": number, "command": "x" * 65536})
        pruning.prune(connection, "one", 1)  # the other bound whose query must suit both databases

    async def of(sandbox_id, kind):
        return [each.data for each in await trail.page("default", sandbox_id, 0, 1000, Filter(kinds=(kind,)))]

    await pair[0].write(flood)
    kept, (dropped,) = await of("one", "asked"), await of("one", "events_dropped")
    assert 7 << 20 < len(kept) * 65536 <= 9 << 20
    assert [each["number"] for each in kept] == list(range(dropped["asked"], 400))
    assert len(await of("other", "asked")) == len(await of("one", "egress_denied")) == 1


def increment(connection):
    count = connection.scalar(sa.select(sa.func.count()).select_from(quotas.table))
    connection.execute(quotas.table.insert(), {"project_id": secrets.token_hex(8), "running": count})


async def counted(records):
    return sorted(await records.read(lambda c: c.scalars(sa.select(quotas.table.c.running)).all()))


async def test_writes_behave_as_if_they_took_turns(pair):
    heard = []

    def work(connection):
        after_commit(connection, lambda: heard.append(None))
        increment(connection)

    await asyncio.gather(*(records.write(work) for _ in range(25) for records in pair))
    assert await counted(pair[0]) == list(range(50)) and len(heard) == 50


async def test_a_reader_who_pages_by_id_misses_no_event(pair):
    trails = [Events(records, Clock()) for records in pair]
    writes = [
        records.write(lambda c, trail=trail: trail.add(c, "default", None, "tick"))
        for _ in range(40)
        for records, trail in zip(pair, trails, strict=True)
    ]
    writing, seen = asyncio.gather(*writes), [0]
    for _ in range(10_000):
        done = writing.done()
        seen += [event.id for event in await trails[0].page("default", None, seen[-1], 100)]
        if done:
            break
    assert len(seen) == 81


async def test_a_host_that_was_given_up_cannot_write(join):
    a, b = await join("a"), await join("b")
    await b.write(lambda c: hosts.end(c, HostState.LOST, hosts.table.c.name == "a"))
    with refused("daemon_stopping"):
        await a.write(increment)
    assert await counted(b) == []


async def test_each_write_happens_once_though_the_database_crashes(join, services):
    records = await join("a")
    writing = asyncio.gather(*(records.write(increment) for _ in range(300)))
    await asyncio.sleep(0.1)
    await asyncio.to_thread(lambda: (services[0].stop(signal.SIGQUIT), services[0].start()))
    await writing
    assert await counted(records) == list(range(300))


async def test_a_commit_whose_answer_is_lost_is_not_repeated(join):
    records = await join("a")

    def unanswered(connection):
        increment(connection)
        driver = connection.connection.driver_connection
        driver.commit()
        driver.close()

    await records.write(unanswered)
    assert await counted(records) == [0]


def test_hosts_that_start_together_migrate_once_and_refuse_a_newer_schema(url, services):
    def start(name):
        SharedRecords(url, name, 60).close()

    with Threads(3) as pool:
        list(pool.map(start, "abc"))
    newer = "UPDATE applied_revisions SET names = 'later'; INSERT INTO alembic_version VALUES ('later')"
    services[0].query(newer, url.rpartition("/")[2])
    with refused("format_too_new"):
        start("a")


def test_stored_images_get_their_makers_from_the_trail(url, services):
    SharedRecords(url, "a", 60).close()
    former = """
        INSERT INTO images VALUES ('p', 'ours', 'd', '{}'), ('p', 'theirs', 'd', '{}');
        INSERT INTO events (project_id, at, kind, actor, data) VALUES
            ('p', 1, 'image_built', 'local as mcp', '{"image": "ours"}'),
            ('p', 2, 'image_built', 'local as mcp', '{"image": "theirs"}'),
            ('p', 3, 'image_built', 'local', '{"image": "ours"}');
        UPDATE alembic_version SET version_num = 'images' WHERE version_num = 'image_makers';
        DELETE FROM applied_revisions
    """
    services[0].query(former, database := url.rpartition("/")[2])
    SharedRecords(url, "a", 60).close()
    by_agents = "SELECT name FROM images WHERE description ->> 'agent_id' IS NOT NULL"
    assert services[0].query(by_agents, database) == [("theirs",)]


async def test_a_host_that_knows_no_migrating_column_still_sets_and_clears_it(join):
    records = await join("a")
    await records.write(lambda connection: sandboxes.insert(connection, sandbox("one")))

    async def migrating_after(**values):
        await records.write(lambda connection: connection.execute(sandboxes.table.update(), values).close())
        return (await records.read(lambda connection: sandboxes.get(connection, "one"))).migrating

    assert await migrating_after(state=State.SLEEPING, wake_at=0)
    assert await migrating_after(host="b")
    assert not await migrating_after(state=State.RUNNING, wake_at=None)
    assert await migrating_after(state=State.SLEEPING, wake_at=0, migrating=True)
    assert not await migrating_after(wake_at=12.5)
    assert not await migrating_after(wake_at=None)

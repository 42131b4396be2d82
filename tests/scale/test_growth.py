"""Paused sandboxes cost the others nothing. Work is counted in SQLite's own steps, which no load disturbs."""

import asyncio
import contextlib
import gc
import json
import types

import httpx
import pytest
import sqlalchemy as sa
from support.in_process import fake_host

from torpor.bench.paused_copies import copy_paused
from torpor.daemon.middleware import wrap
from torpor.features.auth.keys import Keys
from torpor.features.waiting import feature as waiting
from torpor.routes.app import build_app

FEW, MANY = 30, 600
ONE = "/sandboxes/probe"
CALLS = [
    ("POST", "/sandboxes", {"name": "probe", "labels": {"rare": "yes"}}),
    ("POST", f"{ONE}/checkpoints", {"name": "mark"}),
    *(
        ("GET", f"/sandboxes?limit=10&{query}", None)
        for query in ("", "state=paused", "state=running", 'labels={"crowd":"yes"}', 'labels={"rare":"yes"}')
    ),
    ("GET", '/sandboxes?limit=10&labels={"crowd":"yes","number":"7"}', None),
    *(("GET", f"{ONE}/{part}", None) for part in ("usage", "timeline", "checkpoints", "family", "listeners")),
    *(("GET", path, None) for path in (ONE, "/events?limit=10", "/events?sandbox=probe", "/approvals")),
    *(("GET", path, None) for path in ("/checkpoints", "/checkpoints/mark", "/daemon")),
    ("POST", f"{ONE}/pause", {"tier": "disk"}),
    ("POST", f"{ONE}/resume", None),
    ("POST", f"{ONE}/rollback", {"checkpoint": "mark"}),
    ("DELETE", ONE, None),
    ("DELETE", "/checkpoints/mark", None),
]


@contextlib.asynccontextmanager
async def serving(home):
    async with fake_host(home) as host:
        transport = httpx.ASGITransport(wrap(build_app(host), host.use(Keys), local=True))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost/v1") as client:

            async def call(method, path, body=None):
                reply = await client.request(method, path, json=body)
                assert reply.is_success, reply.text
                return reply.json()

            yield host, call


async def paused_one(call):
    made = (await call("POST", "/sandboxes", {}))["id"]
    await call("POST", f"/sandboxes/{made}/pause", {"tier": "disk"})
    return made


@pytest.fixture
def steps():
    """The most steps that each statement has taken."""
    most = {}

    def begin(connection, cursor, statement, *_):
        taken = 0

        def step():
            nonlocal taken
            taken += 1
            most[statement] = max(most.get(statement, 0), taken)

        cursor.connection.set_progress_handler(step, 1)

    sa.event.listen(sa.Engine, "before_cursor_execute", begin)
    yield most
    sa.event.remove(sa.Engine, "before_cursor_execute", begin)


async def test_no_call_reads_the_rows_of_other_sandboxes(fake_home, steps):
    home, seen = fake_home, []
    async with serving(home) as (_, call):
        original = await paused_one(call)
    for numbers in (range(FEW), range(FEW, MANY)):
        await copy_paused(home.path, [original], [{"crowd": "yes", "number": str(n)} for n in numbers])
        async with serving(home) as (_, call):
            steps.clear()
            for each in CALLS:
                await call(*each)
        seen.append(dict(steps))
    before, after = seen
    # The search for a checkpoint to archive runs in the background, and no call waits for it.
    after = {sql: n for sql, n in after.items() if "archived.since" not in sql}
    assert len(before.keys() & after.keys()) > 30
    grown = {sql: (before[sql], n) for sql, n in after.items() if n - before.get(sql, n) >= MANY - FEW}
    assert not grown, json.dumps(grown, indent=1)


def strings_in(root):
    """Not those in the engine, whose bounded cache keeps each statement with its first values."""
    skipped = type, types.ModuleType, types.FunctionType, sa.Engine
    seen, waiting = set(), [root]
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            yield each
        elif id(each) not in seen and not isinstance(each, skipped):
            seen.add(id(each))
            waiting += [*gc.get_referents(each), *(each if isinstance(each, dict) else ())]


async def test_the_daemon_keeps_nothing_for_a_sandbox_on_disk(fake_home):
    async with serving(fake_home) as (host, call):
        paused, running = await paused_one(call), (await call("POST", "/sandboxes", {}))["id"]
        await call("GET", f"/sandboxes/{running}/usage")
        await asyncio.sleep(2 * waiting._ATTACHED_SECONDS)  # a timer names each new sandbox for a moment
        held = set(strings_in(host))
        assert (running in held, paused in held) == (True, False)


@pytest.mark.stress
def test_the_scale_suite_finds_nothing_held(home):
    rows = json.loads(home.cli("bench", "scale", "--quick", "--json", timeout=280).stdout)["rows"]
    held = {row["unit"]: row["median"] for row in rows if row["target"] == "none"}
    assert held == {"processes": 0, "descriptors": 0, "timers": 0}

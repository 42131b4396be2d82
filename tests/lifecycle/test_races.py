import asyncio
import contextlib
import random
import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa
from support.in_process import create, eventually, fake_host
from support.threads import Threads
from support.waiting import refused, until

from torpor import Sandbox, TorporError
from torpor.core.lifecycle import resting
from torpor.records import events
from torpor.records.mirror import Mirror


def at_once(calls):
    def attempt(call):
        try:
            return call()
        except TorporError as error:
            return error

    with Threads(len(calls)) as threads:
        return list(threads.map(attempt, calls))


def assert_matches_reality(home, sandbox):
    info = sandbox.info()
    if info.state == "running":
        assert sandbox.exec("echo yes").stdout == "yes\n"
    assert (info.instance_id in home.keepers()) == (info.state == "running" or info.tier == "memory")


@pytest.mark.parametrize("seed", range(3))
def test_pause_resume_and_terminate_race(home, sandbox, seed):
    def moves(count):
        choices = [
            lambda: Sandbox.get(sandbox.id).pause(),
            lambda: Sandbox.get(sandbox.id).pause(tier="disk"),
            lambda: Sandbox.get(sandbox.id).pause(wait=False),
            *[lambda: Sandbox.get(sandbox.id).resume()] * 3,
        ]
        return random.Random(seed).choices(choices, k=count)

    assert not [each for each in at_once(moves(8)) if isinstance(each, TorporError)]
    assert_matches_reality(home, sandbox)
    outcomes = at_once([*moves(4), sandbox.terminate, *moves(4)])
    assert {each.code for each in outcomes if isinstance(each, TorporError)} <= {"sandbox_terminated"}
    assert sandbox.info().state == "terminated"
    assert sandbox.events()[-1].kind == "terminated"
    assert sandbox.checkpoints() == []
    for call in (sandbox.resume, sandbox.start, sandbox.pause, sandbox.fork, lambda: sandbox.exec("true")):
        with refused("sandbox_terminated"):
            call()


def test_racing_for_a_name_makes_one_sandbox(home):
    found = at_once([lambda: Sandbox.create(name="only", if_exists="get")] * 8)
    assert set(found) == {Sandbox.get("only")}
    outcomes = at_once([lambda: Sandbox.create(name="other")] * 4)
    assert sorted(getattr(each, "code", "made") for each in outcomes) == ["made", *["name_taken"] * 3]
    found[0].terminate()
    assert Sandbox.create(name="only", if_exists="get") != found[0]


def test_a_repeated_key_has_one_effect_and_one_answer(home):
    (sandbox,) = set(
        at_once([lambda: Sandbox.create(labels={"k": "v"}, idempotency_key="make \N{SNOWMAN}")] * 4)
    )
    assert Sandbox.list(labels={"k": "v"}) == [sandbox]
    assert sandbox.fork(2, idempotency_key="fork") == sandbox.fork(2, idempotency_key="fork")
    assert len(Sandbox.list(labels={"k": "v"})) == 3
    assert sandbox.checkpoint(idempotency_key="cp").id == sandbox.checkpoint(idempotency_key="cp").id
    counts = [sandbox.exec("echo x >> log; wc -l < log", idempotency_key="run").stdout for _ in range(2)]
    assert counts == ["1\n", "1\n"]
    first = sandbox.pause(idempotency_key="pause")
    sandbox.resume()
    assert sandbox.pause(idempotency_key="pause") == first
    assert sandbox.info().state == "running"
    with refused("idempotency_key_reused"):
        sandbox.stop(idempotency_key="pause")


@pytest.mark.parametrize("call", ["create", "pause", "fork"])
def test_a_client_killed_in_mid_call_leaves_the_work_whole(new_home, call):
    home = new_home()
    source = Sandbox.create()
    line = {
        "create": "Sandbox.create(idempotency_key='k')",
        "pause": f"Sandbox.get({source.id!r}).pause('disk', idempotency_key='k')",
        "fork": f"Sandbox.get({source.id!r}).fork(2, idempotency_key='k')",
    }[call]
    argv = [sys.executable, "-c", f"from torpor import Sandbox; {line}; input()"]

    def begun():
        with contextlib.suppress(OSError):
            return len(list(home.path.glob("instances/*/*"))) > 1 or any(home.path.glob("checkpoints/*"))

    with subprocess.Popen(argv, stdin=subprocess.PIPE) as client:
        until(begun, every=0.002)
        client.kill()
    subprocess.run(argv, input=b"\n", check=True, timeout=120)
    found = Sandbox.list()
    assert len(found) == {"create": 2, "pause": 1, "fork": 3}[call]
    assert set(home.keepers()) == {each.last_info.instance_id for each in found} - {None}
    assert source.info().state == ("paused" if call == "pause" else "running")


@pytest.mark.slow
@pytest.mark.long
def test_twenty_clients_start_one_daemon(new_home):
    home = new_home()
    program = "from torpor.cli.app import request; input(); print(request('GET', '/daemon')['pid'])"
    clients = [
        subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) for _ in range(20)
    ]
    for client in clients:
        client.stdin.write("\n")
        client.stdin.flush()
    assert {client.communicate(timeout=120)[0] for client in clients} == {f"{home.pid}\n"}
    assert home.log().count("serving") == 1


async def test_a_sandbox_is_never_described_as_older_than_its_events(fake_home, monkeypatch):
    """Readers see a commit while the mirror is still being flushed, before the slot has the new record."""
    async with fake_host(fake_home) as host:
        record, flushed, flush = await create(host), threading.Event(), Mirror.committed
        monkeypatch.setattr(Mirror, "committed", lambda mirror: flushed.wait(30) and flush(mirror))
        pausing = asyncio.create_task(resting.pause(host, record.id))
        paused = sa.select(sa.exists().where(events.table.c.kind == "paused"))
        try:
            await eventually(lambda: host.records.read(lambda c: c.scalar(paused)))
            assert (await host.find("default", record.id)).state == "paused"
        finally:
            flushed.set()
            await pausing

"""What a guest can make the host store is bounded in bytes."""

import json
import time

import pytest
import sqlalchemy as sa
from support.commands import out
from support.counting import EGRESS, CountingServer
from support.waiting import refused

from torpor import Approval, Sandbox
from torpor.core.event_limits import DROPPED, KEPT_BYTES, EventLimits
from torpor.records import events

MIB = 1 << 20
REWRITE = "head -c 20M /dev/urandom > big"


def test_its_own_checkpoints_are_bounded_and_end_with_it(home):
    sandbox = Sandbox.create(disk_mb=64)
    made = sandbox.exec(f"for i in $(seq 8); do {REWRITE}; torpor checkpoint n$i || break; done")
    own = sandbox.checkpoints()
    assert "delete some from outside" in made.stderr and all(each.by_guest for each in own)
    assert sum(each.size_bytes for each in own[:-1]) < 64 * MIB <= sum(each.size_bytes for each in own)

    own[-1].delete()
    out(sandbox, "torpor checkpoint again")
    kept, copy = sandbox.checkpoint("the-owners"), Sandbox.create(checkpoint="again")
    again = copy.info().checkpoint_id
    sandbox.terminate()
    stored = {path.name for path in (home.path / "checkpoints").iterdir()}
    assert {kept.id, again} <= stored and not stored & {each.id for each in own}
    copy.terminate()
    assert not (home.path / "checkpoints" / again).exists()
    kept.delete()


def test_the_checkpoints_of_its_questions_are_bounded(home):
    sandbox = Sandbox.create(disk_mb=32)
    out(sandbox, REWRITE)
    made = [sandbox.ask(f"{n}?").approve().checkpoint_id for n in range(4)]
    *older, newest = sandbox.checkpoints()
    assert newest.id == made[-1] and sum(each.size_bytes for each in older) <= 32 * MIB


def test_questions_that_lapse_lose_their_copies(home):
    sandbox = Sandbox.create()
    ask = "torpor ask --no-wait --key $i --guard a --guard b --guard c --guard d q"
    sandbox.exec(
        f"for f in a b c d; do head -c 1M /dev/urandom > $f; done; for i in $(seq 8); do {ask}; done"
    )
    asked = Approval.list(sandbox=sandbox)
    sandbox.terminate()
    assert len(asked) == 8
    for approval in asked[-3:]:
        assert len(approval.read("a")) == MIB
    for approval in asked[:4]:
        with refused("guard_not_found"):
            approval.read("a")


def test_sleeping_in_the_archive_is_bounded(home):
    sandbox = Sandbox.create(disk_mb=16)
    out(sandbox, "head -c 15M /dev/urandom > big; for i in 1 2; do torpor sleep --tier archive 0.1s; done")
    assert [event.data["tier"] for event in sandbox.events(kinds=["slept"])] == ["archive", "disk"]


def test_recorded_requests_are_bounded(home):
    sandbox = Sandbox.create(disk_mb=16, recover=True, egress=EGRESS)
    with CountingServer() as server:
        sandbox.set_recovery(intercept=["host.torpor.internal"])
        post = "curl -s -o /dev/null -w '%header{torpor-error}' --data-binary @- " + server.url
        assert sandbox.exec(f"head -c 40M /dev/zero | {post}").stdout == "journal_full"
        assert server.seen == [] and not any((home.path / "journal").iterdir())
        server.padding = bytes(6 * MIB)

        def keyed(key):
            return sandbox.request("POST", server.url, headers={"Idempotency-Key": key}).content

        replies = [keyed(key) for key in "abc"]
        sandbox.checkpoint()
        with refused("journal_full"):
            keyed("d")
        assert keyed("a") == replies[0] and len(server.seen) == 3


@pytest.fixture
def trail():
    with sa.create_engine("sqlite://").begin() as connection:
        events.table.create(connection)
        yield connection


def test_a_flood_of_events_pushes_out_only_its_own_kind(trail):
    limits = EventLimits()

    def add(sandbox_id, kind, data):
        row = {"project_id": "p", "sandbox_id": sandbox_id, "at": time.time(), "actor": "guest"}
        trail.execute(events.table.insert(), row | {"kind": kind, "data": data})
        if dropped := limits.trim(trail, sandbox_id, kind, data):
            add(sandbox_id, DROPPED, dropped)

    def of(sandbox_id, kind):
        return events.page(trail, "p", sandbox_id, 0, 1000, events.Filter(kinds=(kind,)))

    add("other", "asked", {})
    add("flood", "egress_denied", {})
    for number in range(400):
        add("flood", "asked", {"number": number, "command": "x" * 65536})
    kept, (dropped,) = of("flood", "asked"), of("flood", DROPPED)
    assert KEPT_BYTES - MIB < sum(len(json.dumps(each.data)) for each in kept) <= KEPT_BYTES + MIB
    assert [each.data["number"] for each in kept] == list(range(dropped.data["asked"], 400))
    assert len(of("other", "asked")) == len(of("flood", "egress_denied")) == 1

"""What a guest can make the host store is bounded in bytes."""

import subprocess

from support.commands import out
from support.counting import EGRESS, CountingServer
from support.waiting import refused, until

from torpor import Approval, Sandbox

MIB = 1 << 20
REWRITE = "head -c 20M /dev/urandom > big"


def test_its_own_checkpoints_are_bounded_and_end_with_it(home):
    sandbox = Sandbox.create(disk_mb=64)
    made = sandbox.exec(f"for i in $(seq 8); do {REWRITE}; torpor checkpoint n$i || break; done")
    own = sandbox.checkpoints()
    assert "delete some from outside" in made.stderr and all(each.by_guest for each in own)
    assert sum(each.added_bytes for each in own[:-1]) < 64 * MIB <= sum(each.added_bytes for each in own)

    own[-1].delete()
    again = out(sandbox, "torpor checkpoint again").strip()
    kept, copy = sandbox.checkpoint("the-owners"), Sandbox.create(checkpoint=again)
    again = copy.info().checkpoint_id
    sandbox.terminate()
    stored = {path.name for path in (home.path / "checkpoints").iterdir()}
    assert {kept.id, again} <= stored and not stored & {each.id for each in own}
    copy.terminate()
    assert not (home.path / "checkpoints" / again).exists()
    kept.delete()


def test_on_a_nearly_full_disk_the_archive_does_not_keep_them(new_home):
    home = new_home(TORPOR_DISK_TIER_MIN_FREE="9999T")
    sandbox = Sandbox.create()
    out(sandbox, f"{REWRITE}; torpor checkpoint")

    def archived():
        return int(
            subprocess.run(["du", "-sb", home.path / "archive"], capture_output=True).stdout.split()[0]
        )

    sandbox.pause(tier="archive")
    assert archived() > 20 * MIB
    sandbox.terminate()
    until(lambda: archived() < MIB)


def test_the_checkpoints_of_its_questions_are_bounded(home):
    sandbox = Sandbox.create(disk_mb=32)
    made = [sandbox.ask(f"{n}?{out(sandbox, REWRITE)}").approve().checkpoint_id for n in range(4)]
    *older, newest = sandbox.checkpoints()
    assert newest.id == made[-1] and sum(each.added_bytes for each in older) <= 32 * MIB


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

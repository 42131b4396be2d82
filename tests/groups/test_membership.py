"""Making, finding and joining groups, with good input and bad."""

import asyncio

import pytest
from support.in_process import fake_host
from support.waiting import refused

from torpor import AsyncGroup, AsyncSandbox, Group, Sandbox
from torpor.core.idempotency import no_receipt
from torpor.core.lifecycle.creating import CreateRequest
from torpor.features.groups import forking, membership
from torpor.records.member import Member, is_alias


@pytest.mark.parametrize("alias", ["db", "DB", "my_db-1.2a", "_x", "1st", "db.1", "0xg", "x" * 63])
def test_good_aliases(alias):
    assert is_alias(alias)


@pytest.mark.parametrize(
    "alias",
    ["", "-a", "a..b", "a.", "a b", "a,b", "db\n", "é", "5", "10.0.0.1", "0x7f.1", "LocalHost", "x" * 64],
)
def test_bad_aliases(alias):
    assert not is_alias(alias)


def test_bad_input_is_refused_and_leaves_nothing(home):
    with Group.create("members-only", labels={"of": "this test"}) as group:
        db = Sandbox.create(name="members-db", group="members-only", alias="db")
        before = Group.list(), Sandbox.list(), set(Group.get(group.id).sandboxes())
        for code, call in (
            ("name_taken", lambda: Group.create("members-only")),
            ("invalid_name", lambda: Group.create("no spaces")),
            ("invalid_name", lambda: Group.create(group.id)),
            ("group_not_found", lambda: Group.get("nowhere")),
            ("group_not_found", lambda: Sandbox.create(group="nowhere", alias="a")),
            ("member_not_found", lambda: group["nobody"]),
            ("alias_taken", lambda: Sandbox.create(group=group, alias="DB")),
            ("alias_taken", lambda: Sandbox.create(group=group, alias="a", aliases=["db"])),
            ("name_taken", lambda: Sandbox.create(group=group, alias="a", name="members-db")),
            ("invalid_alias", lambda: Sandbox.create(group=group, alias="a b")),
            ("invalid_argument", lambda: Sandbox.create(group=group, ports=[0])),
            ("invalid_argument", lambda: Sandbox.create(alias="a")),
            ("image_not_found", lambda: Sandbox.create(group=group, alias="a", image="nothing")),
            ("recover_in_group", lambda: Sandbox.create(group=group, recover=True)),
            ("recover_in_group", lambda: db.update(recover=True)),
            ("checkpoint_not_found", lambda: group.rollback("never")),
            ("invalid_argument", lambda: group.fork(0)),
        ):
            with refused(code):
                call()
        assert (Group.list(), Sandbox.list(), set(group.sandboxes())) == before
        assert group["DB"] == db == Sandbox.create(name=db.name, group=group, alias="db", if_exists="get")
        assert Group.list(labels={"of": "this test"}) == [group]

        forks = group.fork(idempotency_key="members-fork")
        assert group.fork(idempotency_key="members-fork") == forks
        forks[0].terminate()
    assert (group.terminate().state, db.info().state) == ("terminated", "terminated")
    for call in (group.resume, group.fork, lambda: Sandbox.create(group=group)):
        with refused("group_terminated"):
            call()
    Group.create("members-only").terminate()


async def test_the_limits_on_members_and_on_forks(fake_home):
    async with fake_host(fake_home) as host:
        group = (await membership.create(host, "default", None, {}, no_receipt)).group

        def join():
            return membership.join(host, group.id, CreateRequest("default"), Member(alias=""), no_receipt)

        for _ in range(32):
            await join()
        with refused("too_many_members"):
            await join()
        with refused("too_many_members"):
            await forking.fork(host, group, count=9, labels={}, ttl=None, receipt=no_receipt)
        assert len(host.slots.living()) == 32


def test_the_async_twin(home):
    async def use():
        async with await AsyncGroup.create() as group:
            db = await AsyncSandbox.create(group=group)
            assert await group["member-1"] == db and (await group.pause()).state == "paused"
        return (await db.info()).state

    assert asyncio.run(use()) == "terminated"


def test_the_commands(home):
    group = home.cli("group", "create", "by-command").stdout.strip()
    db = home.json("create", "--group", "by-command", "--alias", "db", "--alias", "pg", "--port", "5432")
    assert (db["group_id"], db["alias"], db["aliases"], db["ports"]) == (group, "db", ["pg"], [5432])
    assert home.cli("group", "pause", group).stdout == f"{group} is paused\n"
    point = home.cli("group", "checkpoint", group, "first").stdout.strip()
    assert home.json("group", "resume", group)["sandboxes"]["db"]["state"] == "running"
    home.cli("group", "rollback", group, "first")
    (fork,) = home.cli("group", "fork", group).stdout.split()
    assert fork in home.cli("group", "ls").stdout and point in home.cli("group", "show", group).stdout
    home.cli("group", "rm-checkpoint", group, point)
    assert [each["kind"] for each in home.json("group", "show", group)["checkpoints"]] == ["undo"]
    for each in (group, fork):
        home.cli("group", "rm", each)
    assert not {group, fork} & {each["id"] for each in home.json("group", "ls")}

"""A daemon that restarts or dies, a host that shuts down, and a move that fails half way."""

import contextlib

import httpx
from support.groups import goes_on, talking_group
from support.waiting import refused

from torpor import Group, Sandbox, wire


def described(group):
    members = {alias: (each.state, each.instance_id) for alias, each in group.info().sandboxes.items()}
    return members, group.checkpoints(), Group.list(), Sandbox.list()


def test_connections_outlast_the_daemon_and_a_planned_shutdown(new_home):
    home, group = new_home(), talking_group()
    home.stop_daemon()
    goes_on(group)
    assert not home.shut_down()
    goes_on(group)


def test_a_crash_half_way_changes_all_members_or_none(new_home):
    home, group = new_home(), talking_group()
    path, point = f"/groups/{group.id}", group.checkpoint()

    def crash(at, method, suffix, body=None):
        """The SDK would repeat the call on the next daemon."""
        home.start_daemon()
        home.crash_at(at)
        socket = httpx.HTTPTransport(uds=str(home.path / wire.SOCKET))
        with contextlib.suppress(httpx.TransportError), httpx.Client(transport=socket, timeout=120) as client:
            client.request(method, f"http://torpor/v1{path}{suffix}", json=body)
        assert home.has_crashed()

    before = described(group)
    for at, *call in (
        ("group-frozen", "POST", "/checkpoints"),
        ("group-prepared", "POST", "/pause", {"tier": "disk"}),
        ("group-prepared", "POST", "/rollback", {"checkpoint": point.id}),
        ("group-forked", "POST", "/fork"),
        ("group-prepared", "DELETE", ""),
    ):
        crash(at, *call)
        assert described(group) == before, call
    goes_on(group)
    assert len(home.keepers()) == 2

    crash("group-recorded", "POST", "/pause", {"tier": "disk"})
    assert [each.state for each in group.info().sandboxes.values()] == ["paused"] * 2
    crash("group-recorded", "POST", "/resume")
    crash("group-recorded", "POST", "/rollback", {"checkpoint": point.id})
    goes_on(group)
    assert len(home.keepers()) == 2


def test_a_move_that_one_member_cannot_make_leaves_all_as_they_were(new_home):
    home, group = new_home(TORPOR_QUOTA_RUNNING="3"), talking_group()
    before = described(group)
    with refused("quota_exceeded"):
        group.fork()
    assert described(group) == before and len(home.keepers()) == 2

    point = group.checkpoint()
    before = described(group)
    (home.path / "checkpoints" / point.checkpoints["app"] / "manifest.json").write_text("{}")
    with refused("checkpoint_damaged") as caught:
        group.rollback(point)
    assert "member app" in str(caught.value) and described(group) == before and len(home.keepers()) == 2

    group.pause("disk")
    others = Sandbox.create(), Sandbox.create()
    with refused("quota_exceeded"):
        group.resume()
    assert [each.state for each in group.info().sandboxes.values()] == ["paused"] * 2
    assert len(home.keepers()) == 2
    others[0].terminate()
    group.resume()
    goes_on(group)

"""A group lives on one host, whichever is called, and changes hosts whole."""

import pytest
from support.groups import goes_on, start_talking

from torpor import Group, Sandbox

pytestmark = pytest.mark.slow


def places(group):
    return {(each.host, each.state) for each in group.info().sandboxes.values()}


def test_a_group_stays_together_through_a_drain_and_a_lost_host(fleet):
    fleet.use("a")
    group = Group.create()
    fleet.create_on("a", group=group, alias="db")
    fleet.use("b")
    group = Group.get(group.id)
    Sandbox.create(group=group, alias="app")
    start_talking(group)
    with group.fork()[0] as fork:
        assert places(group) == places(fork) == {("a", "running")}

    assert len(fleet["a"].call("POST", "/hosts/a/drain")["moved"]) == 2
    assert places(group) == {("b", "running")}
    fleet["a"].call("DELETE", "/hosts/a/drain")

    fleet.use("a")
    group = Group.get(group.id)
    group.pause()
    fleet["b"].lose()
    group.resume()
    assert places(group) == {("a", "running")}
    goes_on(group)
    group.terminate()

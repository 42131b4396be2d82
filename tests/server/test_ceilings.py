"""What an agent key may give a sandbox. Nothing here is dialled."""

import pytest
from support.waiting import refused

from torpor import Group, Image, Sandbox, Secret

CEILING = ["*.example.com", "10.1.0.0/16"]


@pytest.fixture(scope="module")
def keys(server):
    for name in ("listed", "other"):
        Secret.set(name, "hunter2hunter2", hosts=["api.example.com"])
    options = ["--role", "agent", "--egress", CEILING[0], "--egress", CEILING[1], "--secret", "listed"]
    return server.home.json("key", "create", *options)["key"], server.key()


@pytest.fixture
def agent(server, keys):
    """The test runs as the agent. It gives a way to act as an admin."""
    with server.acting_as(keys[0]):
        yield lambda: server.acting_as(keys[1])
    for sandbox in Sandbox.list():
        sandbox.terminate()


@pytest.mark.parametrize(
    "asked",
    [
        {"egress": ["example.org"]},
        {"egress": ["*"]},
        {"egress": ["api.example.com", "10.0.0.0/8"]},
        {"egress": ["127.0.0.1"]},
        {"secrets": ["listed", "other"]},
        {"secrets": ["absent"]},
    ],
)
def test_an_agent_creates_nothing_past_its_key(agent, asked):
    with refused("forbidden"):
        Sandbox.create(**asked)
    assert Sandbox.list() == []


def test_a_key_with_no_ceiling_opens_no_private_address_and_no_secret(server, keys):
    with server.acting_as(server.key("agent")):
        for asked in ({"egress": ["10.1.0.0/16"]}, {"secrets": ["listed"]}):
            with refused("forbidden"):
                Sandbox.create(**asked)
        with Sandbox.create() as sandbox:
            assert sandbox.info().egress is None


def test_an_agent_may_narrow_but_not_widen(agent):
    sandbox = Sandbox.create(secrets=["listed"])
    assert sandbox.info().egress == CEILING
    sandbox.set_egress(["api.example.com:443"])
    for rules, unlisted in ((CEILING, "deny"), (None, "deny"), (["api.example.com"], "deny"), ([], "ask")):
        with refused("forbidden"):
            sandbox.set_egress(rules, unlisted=unlisted)
    checkpoint = sandbox.checkpoint()
    with refused("forbidden"):
        Sandbox.create(checkpoint=checkpoint, egress=CEILING)
    (fork,) = sandbox.fork()
    assert fork.info().egress == sandbox.info().egress == ["api.example.com:443"]

    # Neither way back to an earlier state brings back the earlier rules.
    sandbox.set_egress([])
    assert fork.promote().info().egress == []
    sandbox.rollback(checkpoint.id)
    assert sandbox.info().egress == []


@pytest.mark.parametrize("wide", [{}, {"egress": CEILING, "secrets": ["other"]}])
def test_an_agent_cannot_copy_or_roll_back_an_admins_wider_sandbox(agent, wide):
    with agent():
        made = Sandbox.create(**wide)
        checkpoint, (fork,) = made.checkpoint(), made.fork()
    sandbox = Sandbox.get(made.id)
    for move in (
        sandbox.fork,
        lambda: sandbox.rollback(checkpoint.id),
        lambda: Sandbox.create(checkpoint=checkpoint.id),
        Sandbox.get(fork.id).promote,
    ):
        with refused("forbidden"):
            move()
    assert [each.info().state for each in Sandbox.list()] == ["running", "running"]
    with refused("forbidden"):  # it would hold what the wider one had fetched
        Sandbox.create(checkpoint=checkpoint.id, egress=[], secrets=[])

    with agent():  # an admin hands it over by making a narrower copy
        narrowed = Sandbox.create(checkpoint=checkpoint.id, egress=[], secrets=[]).checkpoint()
    copy = Sandbox.create(checkpoint=narrowed.id)
    assert copy.info().egress == []
    with refused("forbidden"):
        copy.rollback(checkpoint.id)


def test_an_agents_build_stays_within_its_key(server, keys):
    recipe = {"source": {"kind": "image", "name": "base"}, "egress": ["example.org"]}
    assert server.http(keys[0]).post("/v1/images", json={"recipe": recipe}).status_code == 403
    with server.acting_as(keys[0]):
        Image.base().start("sleep 1000").build(name="warm")
    assert server.local.get("/v1/images/warm").json()["egress"] == CEILING


def test_a_group_gives_an_agent_no_more_than_its_ceiling(agent):
    group = Group.create()
    own = Sandbox.create(group=group, alias="own")
    assert own.info().egress == CEILING
    with refused("forbidden"):
        Sandbox.create(group=group, egress=["example.org"])
    with agent():
        wide = Sandbox.create(group=group.id, alias="wide")
    for call in (group.fork, group.pause, lambda: own.exec("true"), lambda: Sandbox.create(group=group)):
        with refused("forbidden"):
            call()
    wide.set_egress([])
    point = group.checkpoint()
    for call in (group.terminate, lambda: group.rollback(point)):  # of an admin's member
        with refused("forbidden"):
            call()
    assert [each.state for each in group.info().sandboxes.values()] == ["running"] * 2

"""Every route of the OpenAPI document, called with no key, with each role and from another project."""

import json
import ssl

import pytest
from support.routes import DOCUMENT, ROUTES, call, fits, roles_of
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from torpor import Group, Image, Sandbox, Secret, Volume

# The policy is stated here, apart from the code, so that a slip in a route's annotation shows.
PUBLIC = r"GET /health"
DECISIONS = r"POST /approvals/\{\w+\}/(approve|deny)"
OPERATING = r"\w+ /(keys|daemon|gc|hosts)\b.*|PATCH /quota"
NOT_FOR_AGENTS = rf"{DECISIONS}|{OPERATING}|(PUT|POST|PATCH|DELETE) /secrets\b.*"
# Anybody may sign in to the console: a session has the role and the ceiling of the key that opened it.
FOR_REVIEWERS = rf"{DECISIONS}|GET .*|POST /console/.*"
# These make a thing of the caller's own under the name, whoever else has one.
MAKES_BY_NAME = r"PUT /\w+/\{\w+\}"
# An upload is asked after by its digest, and that of another project is answered as absent.
BY_CONTENT = r"GET /image-uploads/.*"
# A host is in no project, and only the operator may name one.
OF_A_HOST = r"\w+ /hosts/.*"


@pytest.fixture(scope="module")
def things(server):
    """One thing of each kind in the project `ours`, by the first word of its routes."""
    with server.acting_as(server.key(project="ours")):
        Secret.set("ourssecret", "hunter2hunter2", hosts=["example.com"])
        sandbox = Sandbox.create(name="ourssandbox", egress=[])
        sandbox.listener(9)
        made = {
            "sandboxes": sandbox.id,
            "checkpoints": sandbox.checkpoint("ourscheckpoint").id,
            "secrets": "ourssecret",
            "volumes": Volume.create("oursvolume").name,
            "groups": Group.create("oursgroup").id,
            "images": Image.base().build(name="oursimage").name,
            "approvals": sandbox.ask("ours?").id,
            "keys": server.home.json("key", "create", "ourskey")["id"],
        }
    return made


def test_the_server_has_the_routes_that_are_walked_here(server):
    assert server.http().get("/v1/openapi.json").json() == json.loads(json.dumps(DOCUMENT))


def test_only_public_routes_answer_without_a_good_key(server, things):
    revoked = server.key(project="ours")
    server.local.delete(f"/v1/keys/{revoked}").raise_for_status()
    for key in (None, "torpor_" + "0" * 40, revoked):
        with server.http(key) as client:
            statuses = {route: call(client, route, things)[0] for route in ROUTES}
        assert statuses == {route: 200 if fits(PUBLIC, route) else 401 for route in ROUTES}


@pytest.mark.parametrize("role", ["admin", "agent", "reviewer"])
def test_a_role_is_refused_exactly_where_the_document_says(server, role):
    routes = [route for route in ROUTES if not fits(PUBLIC, route)]
    with server.http(server.key(role)) as client:
        statuses = {route: call(client, route, {}, valid=False)[0] for route in routes}
    assert {route for route in routes if statuses[route] == 403} == {
        route for route in routes if role not in roles_of(route)
    }
    assert not {route for route in routes if statuses[route] == 401 or statuses[route] >= 500}


def test_the_roles_follow_the_policy():
    for route in (route for route in ROUTES if not fits(PUBLIC, route)):
        roles = roles_of(route)
        assert "admin" in roles, route
        assert not ("agent" in roles and fits(NOT_FOR_AGENTS, route)), route
        assert "reviewer" not in roles or fits(FOR_REVIEWERS, route), route
        assert "reviewer" in roles or not fits(DECISIONS, route), route


def test_another_project_finds_nothing_and_changes_nothing(server, things):
    apart = f"{MAKES_BY_NAME}|{BY_CONTENT}|{OF_A_HOST}"
    named = [route for route in ROUTES if "{" in route and not fits(apart, route)]
    kinds = {route.split("/")[1] for route in named}
    assert kinds <= things.keys(), "add one of each new kind to the fixture `things`"
    with server.http(server.key(project="ours")) as ours, server.http(server.key(project="theirs")) as theirs:
        before = ours.get("/v1/events").json()
        for route in named:
            status, body = call(theirs, route, things)
            assert status == 404 and "no_route" not in body, (route, body)
        assert call(theirs, "GET /sandboxes/{sandbox}", {"sandboxes": "ourssandbox"})[0] == 404
        for route in (route for route in ROUTES if route.startswith("GET") and "{" not in route):
            body = call(theirs, route, {})[1]
            assert not [mark for mark in (*things.values(), '"ours') if mark in body], route
            if any(each["name"] == "sandbox" for each in ROUTES[route].get("parameters", [])):
                assert call(theirs, route, {}, sandbox=things["sandboxes"])[0] == 404, route
        for body in (
            {"checkpoint": things["checkpoints"]},
            {"secrets": ["ourssecret"]},
            {"image": "oursimage"},
            {"group": things["groups"]},
            {"volumes": {"/data": "oursvolume"}},
        ):
            assert theirs.post("/v1/sandboxes", json=body).status_code == 404, body
        assert ours.get("/v1/events").json() == before
        # The same calls find each thing for its owner, so a 404 above was no accident.
        for route in named:
            if fits(r"GET /\w+/\{\w+\}", route):
                assert call(ours, route, things)[0] == 200, route


def test_an_agent_never_sees_an_approvals_link(server, things):
    with server.http(server.key("reviewer", project="ours")) as reviewer:
        token = reviewer.get(f"/v1/approvals/{things['approvals']}").json()["url"].rpartition("/")[2]
    with server.http(server.key("agent", project="ours")) as agent:
        for route in ROUTES:
            if route.startswith("GET") and "reviewer" in roles_of(route):
                assert token not in call(agent, route, things)[1], route


@pytest.mark.parametrize(("role", "status"), [(None, 401), ("reviewer", 403)])
def test_a_terminal_which_the_document_cannot_list_is_guarded_too(server, things, role, status):
    url = f"wss{server.url.removeprefix('https')}/v1/sandboxes/{things['sandboxes']}/processes/9/terminal"
    offered = role and ["torpor", f"bearer.{server.key(role, project='ours')}"]
    with pytest.raises(InvalidStatus) as refusal:
        connect(
            url,
            ssl=ssl.create_default_context(cafile=server.ca_file),
            subprotocols=offered,
            proxy=None,
            open_timeout=60,
        )
    assert refusal.value.response.status_code == status

"""What an agent or a reviewer can get from the other things in its project."""

import json
import ssl
from datetime import datetime
from types import SimpleNamespace

import pytest
from egress.servers import Web
from support.asking import pending
from support.routes import WITH_E2B, call, fits, kind_of, roles_of
from support.threads import Threads
from support.waiting import refused, until
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from torpor import Approval, Group, Image, Sandbox, Secret, Volume
from torpor.routes.app import build_app
from torpor.wire import AS_AGENT

PRIVATE = "hunter2hunter2"

# A new route is walked too, and is expected to refuse unless it is listed here.
DESCRIBES = r"GET /sandboxes/\{sandbox\}|GET /groups/\{group\}(/checkpoints)?"
# These work inside a sandbox, as a command could, or narrow it.
USES = r"(E2B )?\w+ /sandboxes/\{sandbox\}/(files\b.*|contexts/.*|egress|network|recovery)"
# The walk cannot name their subjects, or gives them no change to make, so other tests call them.
TESTED_APART = r"DELETE /sandboxes/\{sandbox\}/(checkpoints|listeners)/.*|PATCH /sandboxes/\{sandbox\}"


@pytest.fixture(scope="module")
def world(server):
    """An admin's things: `wide` is beyond the agent's ceiling, and `narrow` is within it."""
    Secret.set("admins", "a value", hosts=["api.example.com"])
    beyond = {"egress": ["api.example.com"], "secrets": ["admins"], "env": {"PW": PRIVATE}}
    wide = Sandbox.create(name="wide", **beyond)
    wide.exec(f"echo {PRIVATE}")
    wide.run_code(f"{PRIVATE!r}")
    narrow = Sandbox.create(name="narrow", egress=[], env={"MODE": "shared"})
    Image.base().env({"MODE": "baked"}).build(name="plain")
    for name, options in (("wide", beyond), ("narrow", {"egress": []})):
        Sandbox.create(group=(group := Group.create(name=name)), **options)
        group.checkpoint("9")  # as the walk calls whatever a path names second
    made = SimpleNamespace(
        agent=server.key("agent", egress=["api.example.com"]),
        wide=wide,
        narrow=narrow,
        token=wide.listener(9).token,
        golden=narrow.checkpoint("golden"),
        volume=Volume.create("admins"),
    )
    made.things = {"sandboxes": wide.id, "checkpoints": wide.checkpoint("wide-point").id}
    made.things |= {
        "images": "plain",
        "groups": "wide",
        "approvals": wide.ask("Go on?").id,
        "templates": made.things["checkpoints"],
    }
    return made


@pytest.fixture
def web():
    with Web() as running:
        yield running


def websocket(server, path, key):
    return connect(
        "wss" + server.url.removeprefix("https") + path,
        ssl=ssl.create_default_context(cafile=server.ca_file),
        subprotocols=["torpor", f"bearer.{key}"],
        proxy=None,
        open_timeout=60,
    )


def test_every_route_refuses_an_agent_a_sandbox_beyond_its_ceiling(server, world):
    about = r".*\{(sandbox|group|checkpoint|approval)\}.*|E2B DELETE /templates/\{reference\}"
    routes = [route for route in WITH_E2B if fits(about, route)]
    before = world.wide.events()
    with server.http(world.agent) as agent:
        statuses = {route: call(agent, route, world.things)[0] for route in routes}
        assert statuses == {route: 200 if fits(DESCRIBES, route) else 403 for route in routes}
        for route, operation in WITH_E2B.items():
            if any(
                (each["name"], each["in"]) == ("sandbox", "query") for each in operation.get("parameters", [])
            ):
                assert call(agent, route, {}, sandbox="wide")[0] == 403, route
        for path, body in (
            ("/v1/sandboxes", {"name": "wide", "if_exists": "get"}),
            ("/v1/sandboxes", {"checkpoint": "wide-point", "secrets": []}),
            ("/v1/sandboxes/wide-point/export", None),
            ("/sandboxes", {"templateID": "wide-point"}),
        ):
            assert agent.post(path, json=body).status_code == 403, body
        assert agent.get("/v1/approvals").json()["items"] == []
    assert len(routes) > 60 and world.wide.events() == before


def test_so_does_every_websocket(server, world):
    paths = [route.path for route in build_app(None).routes if not hasattr(route, "methods")]
    paths.remove(live := "/v1/console/live")  # it is about the whole project, and not for agents at all
    with pytest.raises(InvalidStatus, match="403"):
        websocket(server, live, world.agent)
    assert paths
    for path in paths:
        with websocket(server, path.format(sandbox="wide", process=9, port=9), world.agent) as socket:
            assert json.loads(socket.recv(60))["error"]["code"] == "forbidden"


def test_an_admin_that_acts_as_an_agent_is_held_likewise(server, world):
    """The MCP server does that."""
    for name, status in (("wide", 403), ("narrow", 200)):
        reply = server.local.post(
            f"/v1/sandboxes/{name}/exec", json={"command": "true"}, headers={AS_AGENT: "x"}
        )
        assert reply.status_code == status


@pytest.mark.parametrize("role", ["agent", "reviewer"])
def test_no_route_shows_a_value_a_command_or_its_output(server, world, role):
    def showing(key):
        with server.http(key) as client:
            bodies = {
                route: call(client, route, world.things)[1]
                for route in WITH_E2B
                if "GET " in route and "reviewer" in roles_of(route)
            }
        return {route for route, body in bodies.items() if PRIVATE in body or world.token in body}

    expected = {"GET /sandboxes", "GET /events", "GET /events/export", "GET /sandboxes/{sandbox}/glimpse"}
    assert showing(server.key()) > expected
    key = world.agent if role == "agent" else server.key(role)
    assert showing(key) == set()
    with server.acting_as(key):
        assert Sandbox.get("wide").info().env == {"PW": "[hidden]"}
        assert Sandbox.get("narrow").info().env == {"MODE": "shared" if role == "agent" else "[hidden]"}
    with server.http(key) as client:
        for route in ("GET /images", "GET /images/{name}"):
            assert ("baked" in call(client, route, world.things)[1]) == (role == "agent")
        build = server.http(server.key()).post("/v3/templates", json={"name": "built"}).json()["buildID"]
        status = client.get(f"/templates/built/builds/{build}/status").status_code
        assert status == (404 if role == "agent" else 403)


def test_every_route_refuses_an_agent_to_replace_or_delete_what_an_admin_made(server, world):
    things = {"sandboxes": "narrow", "checkpoints": "golden", "templates": "golden", "volumes": "admins"}
    things |= {"secrets": "admins", "groups": "narrow"}
    changing = [route for route in WITH_E2B if fits(r"(E2B )?(DELETE|PUT|PATCH) .*\{.*", route)]
    apart = rf"{USES}|{TESTED_APART}|.* /(images|volumecontent)/.*|E2B PUT /templates/.*"
    with server.http(world.agent) as agent:
        for route in (route for route in changing if not fits(apart, route)):
            by_id = {"volumes": world.volume.id} if route.startswith("E2B") else {}
            assert kind_of(route) in things or "agent" not in roles_of(route), route
            assert call(agent, route, things | by_id)[0] == 403, route
        assert agent.post("/sandboxes/narrow/timeout", json={"timeout": 1}).status_code == 403
        assert agent.post("/sandboxes/narrow/snapshots", json={"name": "golden"}).status_code == 403
        token = agent.get(f"/volumes/{world.volume.id}").json()["token"]
    with server.http(token) as files:
        routes = [route for route in WITH_E2B if kind_of(route) == "volumecontent"]
        for route in routes:
            status = call(files, route, {"volumecontent": world.volume.id})[0]
            assert status == (404 if "GET" in route else 403), route


def test_an_agent_uses_an_admins_narrow_sandbox_and_keeps_what_it_adds(server, world):
    world.narrow.listener(8)
    with server.acting_as(world.agent):
        narrow = Sandbox.create(name="narrow", if_exists="get")
        assert (narrow.exec("echo $MODE").stdout, narrow.info().by_agent) == ("shared\n", False)
        (fork,) = narrow.fork()
        for move in (
            lambda: narrow.update(name="mine"),
            lambda: narrow.update(labels={"mine": "yes"}),
            lambda: narrow.update(ttl=1),
            lambda: narrow.rollback("golden"),
            lambda: narrow.delete_checkpoint("golden"),
            lambda: narrow.listener(8, public=True),
            lambda: narrow.listener(8).close(),
            lambda: fork.checkpoint("golden"),
            lambda: Sandbox.create(volumes={"/data": "admins"}),
            lambda: fork.fork(volumes={"/data": "admins"}),
            fork.promote,
        ):
            with refused("forbidden"):
                move()
        narrow.listener(7).close()
        narrow.checkpoint("the-agents").delete()
        volume = Volume.create("agents")
        volume.update(size_mb=5)
        own = Sandbox.create(volumes={"/data": "admins:ro", "/own": "agents"})
        assert own.info().by_agent and volume.by_agent
    with server.acting_as(server.key("agent")):  # agents of one project share what they make
        for each in (own, fork):
            Sandbox.get(each.id).terminate()
        Volume.get("agents").delete()
    assert (world.narrow.info().state, [each.port for each in world.narrow.listeners()]) == ("running", [8])


def test_a_persons_yes_widens_a_sandbox_only_for_the_key_that_made_it(server, world, web):
    with server.acting_as(world.agent):
        sandbox = Sandbox.create(egress=[], unlisted="ask", env={"MODE": "own"})
        token = server.http(world.agent).post(f"/sandboxes/{sandbox.id}/connect").json()["envdAccessToken"]
    with Threads() as pool:
        waiting = pool.submit(sandbox.exec, f"curl -f http://host.torpor.internal:{web.port}/ && sleep 0.5")
        Approval.get(pending(sandbox).id).approve(always=True)
        assert waiting.result().exit_code == 0
    assert sandbox.info().egress and sandbox.info().env == {"MODE": "own"}
    assert sandbox.exec("echo mine").stdout == "mine\n"
    with server.acting_as(server.key("agent")), refused("forbidden"):
        Sandbox.get(sandbox.id).exec("true")

    def by_e2b_token():
        return server.http().get("/health", headers={"e2b-sandbox-id": sandbox.id, "x-access-token": token})

    assert by_e2b_token().status_code == 204
    Sandbox.get(sandbox.id).set_egress(["example.org"])
    assert by_e2b_token().status_code == 403
    with refused("forbidden"):
        sandbox.exec("true")


def test_header_rules_are_for_the_key_that_set_them(server, world):
    rules = {"api.example.com": [{"transform": {"headers": {"x-token": PRIVATE}}}]}
    network = {"allowOut": ["api.example.com"], "rules": rules}
    for maker, status in ((server.key(), 403), (world.agent, 200)):
        made = server.http(maker).post("/sandboxes", json={"network": network}).json()["sandboxID"]
        assert server.http(world.agent).get(f"/v1/sandboxes/{made}/processes").status_code == status
        Sandbox.get(made).terminate()


def test_an_agent_resumes_an_admins_sandbox_and_leaves_its_timeout(server, world):
    body, agent = {"network": {"allowOut": ["api.example.com"]}, "timeout": 3600}, server.http(world.agent)
    made = server.http(server.key()).post("/sandboxes", json=body).json()["sandboxID"]
    rules = {"api.example.com": [{"transform": {"headers": {"x-token": PRIVATE}}}]}
    assert agent.put(f"/sandboxes/{made}/network", json=body["network"] | {"rules": rules}).status_code == 403
    assert agent.post(f"/sandboxes/{made}/pause").status_code == 204
    assert agent.post(f"/sandboxes/{made}/connect", json={"timeout": 300}).status_code == 201
    ends = datetime.fromisoformat(agent.get(f"/sandboxes/{made}").json()["endAt"])
    assert ends.timestamp() == pytest.approx(Sandbox.get(made).info().changed_at + 3600, abs=2)
    Sandbox.get(made).terminate()


def test_a_repeated_idempotency_key_gives_nothing_beyond_the_callers_ceiling(server, world):
    closed = server.key("agent", egress=[])
    for path, body in (("/sandboxes", {"network": {"allowPublicTraffic": False}}), ("/v1/sandboxes", {})):
        first, other, again = (
            server.http(key).post(path, json=body, headers={"idempotency-key": path})
            for key in (world.agent, closed, world.agent)
        )
        assert (first.is_success, other.status_code) == (True, 403), path
        made = first.json().get("id") or first.json()["sandboxID"]
        assert made in again.text
        Sandbox.get(made).terminate()


def test_widening_a_sandbox_ends_an_agents_open_calls(server, world):
    with server.acting_as(world.agent):
        sandbox = Sandbox.create(egress=[])
        shell = sandbox.spawn("bash", pty=True)
    admins, path = Sandbox.get(sandbox.id), f"/v1/sandboxes/{sandbox.id}"
    with (
        websocket(server, f"{path}/processes/{shell.id}/terminal", world.agent) as terminal,
        Threads() as pool,
    ):
        waiting = pool.submit(server.http(world.agent).post, f"{path}/exec", json={"command": "sleep 30"})
        until(lambda: "sleep 30" in server.local.get(f"{path}/processes").text)
        admins.set_egress(["api.example.com"])  # within the ceiling
        terminal.send(b"echo $((6 * 7))\n")
        until(lambda: "42" in str(terminal.recv(30)))
        admins.set_egress(["example.org"])
        with pytest.raises(ConnectionClosed):
            until(lambda: terminal.recv(10) is None)
        assert "example.org" in waiting.result().json()["error"]["message"]
    admins.terminate()

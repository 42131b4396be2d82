import json
import socket
from urllib.parse import urlsplit

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox, SandboxException, Secret
from support.sites import PORT, SERVER
from support.waiting import until
from websockets.sync.client import connect

import torpor

pytestmark = pytest.mark.slow

ONLY_API = {"allow_out": ["api.test", "127.0.0.1"], "deny_out": [ALL_TRAFFIC]}


def serve(sandbox, http, **headers):
    torpor.Sandbox.get(sandbox.sandbox_id).spawn(SERVER)
    headers["host"] = sandbox.get_host(PORT)
    until(lambda: http.get("/", headers=headers).status_code == 200)
    return headers


def fetches(sandbox, url):
    try:
        return sandbox.commands.run(f"curl -fsS -m 50 {url}").stdout == "hello"
    except CommandExitException:
        return False


def test_a_port_is_served_and_wakes_its_sandbox(http):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    host = serve(sandbox, http)
    assert http.post("/echo", content=iter([b"x" * 300_000] * 3), headers=host).content == b"x" * 900_000
    # The daemon's own routes are not on a sandbox's origin.
    assert http.get("/console/?a=%2F", headers=host).json()["target"] == "/console/?a=%2F"
    closed = http.get("/", headers={"host": sandbox.get_host(9)})
    assert closed.status_code == 502 and "port is not open" in closed.json()["message"]
    sandbox.pause()
    with (
        socket.create_connection(("127.0.0.1", urlsplit(str(http.base_url)).port)) as dialled,
        connect(f"ws://{host['host']}/ws", sock=dialled, open_timeout=120) as link,
    ):
        link.send("hi")
        assert link.recv(60) == "1 hi"
    sandbox.kill()
    assert http.get("/", headers=host).status_code == 502


def test_a_private_port_takes_its_token(http):
    sandbox = Sandbox.create(
        network={"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"}
    )
    headers = serve(sandbox, http, **{"e2b-traffic-access-token": sandbox.traffic_access_token})
    seen = http.get("/", headers=headers).json()["headers"]
    assert dict(seen)["host"] == f"localhost:{PORT}" and sandbox.traffic_access_token not in json.dumps(seen)
    assert http.get("/", headers={"host": headers["host"]}).status_code == 403
    assert http.get("/", headers={"host": f"{PORT}-{torpor.Sandbox.create().id}.any.test"}).status_code == 403


def test_rules_and_their_update(web):
    sandbox = Sandbox.create(network=ONLY_API)
    assert fetches(sandbox, web.url(scheme="http")) and not fetches(
        sandbox, web.url("/", "other.test", "http")
    )
    assert sandbox.get_info().network["allow_out"] == ONLY_API["allow_out"]
    sandbox.update_network({"allow_out": ["127.0.0.1"]})
    assert fetches(sandbox, web.url("/", "other.test", "http"))
    sandbox.update_network({"allow_internet_access": False})
    assert not fetches(sandbox, web.url(scheme="http"))


def test_an_agent_keeps_to_its_ceiling(key):
    agent = key("agent", egress="*.test")
    with pytest.raises(SandboxException, match="ceiling"):
        Sandbox.create(api_key=agent, network=ONLY_API)
    sandbox = Sandbox.create(api_key=agent, network={"deny_out": ["198.51.100.0/24"]})
    assert torpor.Sandbox.get(sandbox.sandbox_id).info().egress == ["*.test"]
    with pytest.raises(SandboxException, match="not widen"):
        sandbox.update_network({})


def test_rules_put_secrets_into_headers(home, web, key):
    def quoting(name, host="api.test"):
        headers = {"Authorization": f"Key {Secret.fill(name)}", "X-Plain": "a-literal-token"}
        return ONLY_API | {"rules": {host: [{"transform": {"headers": headers}}]}}

    Secret.create("token", "first-value", metadata={"team": "a"})
    sandbox = Sandbox.create(network=quoting("token"))
    assert fetches(sandbox, web.url())
    assert Secret.update("token", "second-value").version == 2 and fetches(sandbox.fork()[0], web.url())
    sent = [(each.headers["Authorization"], each.headers["X-Plain"]) for each in web.seen]
    assert sent == [("Key first-value", "a-literal-token"), ("Key second-value", "a-literal-token")]
    assert [(each.name, each.metadata) for each in Secret.list().next_items()] == [("token", {"team": "a"})]
    assert not any(b"a-literal-token" in path.read_bytes() for path in home.path.glob("records.db*"))

    torpor.Secret.set("bound", "value", hosts=["other.test"])
    for options, words in (
        ({"network": quoting("bound")}, "is for other.test"),
        ({"network": quoting("absent")}, "no secret"),
        ({"network": quoting("token"), "api_key": key("agent", egress="api.test,127.0.0.1")}, "may not use"),
    ):
        with pytest.raises(SandboxException, match=words):
            Sandbox.create(**options)
    other = Sandbox.create(network=quoting("bound", "other.test"))
    other.update_network(ONLY_API | {"allow_out": ["other.test", "127.0.0.1"]})
    assert fetches(other, web.url(host="other.test")) and web.seen[-1].headers["Authorization"] is None
    assert Secret.destroy("token") and not Secret.exists("token") and not fetches(sandbox, web.url())

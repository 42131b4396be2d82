"""Requests that are past a bound, sent to a daemon whose memory is capped."""

import json
import re
import resource
import socket
from pathlib import Path

import pytest
from support.homes import Home
from support.serving import serve
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from torpor import Sandbox

ROOM = 96 << 20  # that the daemon may grow by
JSON = {"content-type": "application/json"}


def memory(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) << 10


@pytest.fixture(scope="module")
def server(shared_home):
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home, serve(home) as made:
        made.sandbox, made.admin = Sandbox.create(), made.key()
        with made.http(made.admin) as client:
            made.token = client.post(f"/sandboxes/{made.sandbox.id}/connect").json()["envdAccessToken"]
        yield made
        assert "Traceback" not in made.log_path.read_text()


@pytest.fixture
def client(server):
    """The cap stops a runaway. It counts threads' stacks and arenas too, so the peak is checked as well."""
    pid = server.home.pid
    former = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (memory(pid, "VmData") + 8 * ROOM, former[1]))
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = memory(pid, "VmRSS")
    with server.http(server.admin) as made:
        yield made
    resource.prlimit(pid, resource.RLIMIT_DATA, former)
    assert memory(pid, "VmHWM") - before < ROOM


def keys(count, value=0):
    return dict.fromkeys(map(str, range(count)), value)


def recipe(**step):
    return {"recipe": {"source": {"kind": "image", "name": "base"}, "steps": [step] * 400}}


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        ("POST /v1/sandboxes", lambda: {"egress": [1] * 1_300_000}, "body_too_large"),
        ("POST /v1/sandboxes", lambda: {"egress": [[]] * 1_000_000}, "body_too_large"),
        ("POST /v1/sandboxes", lambda: {"egress": ["a,b"] * 500_000}, "body_too_large"),
        ("POST /v1/sandboxes", lambda: {"egress": ["a.com"] * 1001}, "too_many_rules"),
        ("POST /v1/sandboxes", lambda: {"egress": ["a" * 4_000_000]}, "invalid_rule"),
        ("POST /v1/sandboxes", lambda: {"egress": ["\xfc." * 99] * 1000}, "too_many_rules"),
        (
            "POST /v1/sandboxes/ID/requests",
            lambda: {"url": "x", "headers": [["a", "b" * 9999]] * 99},
            "invalid_argument",
        ),
        ("POST /v1/sandboxes", lambda: {"labels": keys(29_000)}, "invalid_label"),
        ("POST /v1/sandboxes", lambda: {"env": keys(20_000)}, "invalid_argument"),
        ("POST /v1/sandboxes", lambda: {"env": {"k" * 4_000_000: 1}}, "invalid_env"),
        ("POST /v1/sandboxes", lambda: {"k" * 4_000_000: 1}, "invalid_argument"),
        ("POST /v1/sandboxes", lambda: keys(29_000), "invalid_argument"),
        ("PUT /v1/sandboxes/ID/egress", lambda: {"egress": [["a" * 4_000_000]]}, "invalid_rule"),
        ("POST /v1/sandboxes/ID/exec", lambda: {"command": [1] * 29_000}, "invalid_argument"),
        (
            "POST /v1/sandboxes/ID/approvals",
            lambda: {"question": "?", "guard": [1] * 9999},
            "too_many_guards",
        ),
        ("POST /v1/sandboxes/ID/files/mkdir", lambda: {"path": "a/" * 2_000_000}, "bad_path"),
        ("POST /v1/images", lambda: recipe(kind="pip", packages=[1] * 70), "invalid_argument"),
        ("POST /console/session", lambda: {"code": "x" * 200_000}, "body_too_large"),
        ("POST /sandboxes", lambda: {"network": {"allowOut": [1] * 1_300_000}}, "body_too_large"),
        ("POST /sandboxes", lambda: {"network": {"rules": keys(9999)}}, "too_many_rules"),
        (
            "POST /sandboxes",
            lambda: {"network": {"rules": {"a.test": [{"transform": {"headers": keys(999, "x")}}]}}},
            "too_many_rules",
        ),
    ],
)
def test_a_body_past_a_bound_gets_a_short_refusal(server, client, route, body, code):
    method, path = route.replace("ID", server.sandbox.id).split()
    reply = client.request(method, path, content=json.dumps(body()), headers=JSON)
    assert (reply.json().get("error_code") or reply.json()["error"]["code"]) == code
    assert len(reply.content) < 800


def test_e2b_calls_inside_a_sandbox_are_bounded_too(server, client):
    headers = JSON | {"e2b-sandbox-id": server.sandbox.id, "x-access-token": server.token}
    for path, port, body in [
        ("/process.Process/SendInput", "49983", {"input": [0] * 5_000_000}),
        ("/filesystem.Filesystem/Stat", "49983", {"path": "a" * 5_000_000}),
        ("/execute", "49999", {"code": "1", "env_vars": keys(200_000)}),
    ]:
        reply = client.post(path, json=body, headers=headers | {"e2b-sandbox-port": port})
        # E2B's SDKs would take an RPC's 413 for a rate limit.
        assert reply.status_code == (413 if path == "/execute" else 400) and len(reply.content) < 800
        assert re.search(r"more than|over \d|at most", reply.text), reply.text


def test_an_error_points_at_the_wrong_item(server):
    reply = server.local.post(f"/v1/sandboxes/{server.sandbox.id}/exec", json={"command": ["ls", "a", 1, 2]})
    assert reply.json()["error"]["message"].endswith("command: input should be a valid string (at 2)")


def test_commas_in_text_are_no_values(server):
    text = '[{"a\\\\", 1},' * 50_000
    assert server.sandbox.run_code(f"len({text!r})").text == str(len(text))


def exchange(server, request):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60) as connection:
        connection.sendall(request)
        return connection.recv(4096)


def test_a_large_body_is_not_read_without_a_key(server):
    for path in (b"/v1/sandboxes", b"/sandboxes"):
        head = b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-length: 4000000\r\n\r\n" % path
        assert exchange(server, head).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"?" + b"a" * 70_000, b"414"),
        (b"?" + b"state=x&" * 5000 + b" HTTP/1.1\r\n\r\n", b"414"),
        (b" HTTP/1.1\r\n" + b"a: b\r\n" * 100_000, b"431"),
        (b" HTTP/1.1\r\na: " + b"b" * 140_000 + b"\r\n\r\n", b"431"),
        (b" HTTP/1.1\r\na: " + b"b" * 1_000_000, b"431"),
    ],
    ids=["long URL", "many parameters", "many headers", "long header", "endless header"],
)
def test_a_head_past_a_bound_is_refused(server, client, rest, status):
    reply = exchange(server, b"GET /v1/sandboxes" + rest)
    assert reply.split()[1] == status
    assert json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["code"] == "head_too_large"


def test_the_bound_on_a_head_is_for_each_request(client):
    assert {client.get("/v1/whoami", headers={"a": "b" * 100_000}).status_code for _ in range(9)} == {200}


def test_a_terminal_refuses_large_messages(server):
    process = server.sandbox.spawn("cat", pty=True)
    path = f"/v1/sandboxes/{server.sandbox.id}/processes/{process.id}/terminal"
    url = server.url.replace("http", "ws") + path
    with connect(url, additional_headers={"x-api-key": server.admin}, proxy=None) as terminal:
        assert json.loads(terminal.recv(60))["type"] == "attached"
        for message in (json.dumps({"type": "close"} | keys(100_000)), bytes(2 << 20)):
            terminal.send(message)
            reply = terminal.recv(60)
            assert json.loads(reply)["type"] == "refused" and len(reply) < 800
        with pytest.raises(ConnectionClosed):
            terminal.send(bytes(17 << 20))
            terminal.recv(60)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ('torpor ask --allow "[$(printf %0100000d 0 | tr 0 :)" ok -- true', "at most 1024"),
        ("torpor ask $(seq -f '--guard /%g' 1001) ok", "limit of 1,000"),
        ("torpor ask ok -- $(seq 17000)", "limit of 16,384"),
        ("torpor request $(seq -f '-H a%g:b' 300) http://a.test/", "256 headers"),
    ],
    ids=range(4),
)
def test_what_a_guest_asks_is_bounded(server, command, words):
    result = server.sandbox.exec(command)
    assert result.exit_code and words in result.stderr and len(result.stderr) < 800

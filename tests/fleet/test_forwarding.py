"""Any host answers any call."""

import os
import socket
import ssl
import threading

import httpx
import pytest
from support.counter import add, start_counter
from support.fleets import DOMAIN
from support.ssh import ECHO, connected
from support.threads import Threads
from support.waiting import refused, until
from websockets.sync.client import connect

from torpor import Sandbox, Secret

pytestmark = pytest.mark.slow


def test_calls_and_streams_reach_the_owner(fleet):
    made = fleet.create_on("a", name="far")
    fleet.use("b")
    sandbox = Sandbox.get("far")
    assert sandbox.id == made.id and sandbox.exec("echo hello").stdout == "hello\n"
    _, who = start_counter(sandbox)
    assert add(sandbox, 2) == (2, who)
    sandbox.files.write("/tmp/big", data := os.urandom(20 << 20))
    assert sandbox.files.read("/tmp/big") == data
    with refused("file_not_found"):
        sandbox.files.read("/tmp/absent")
    point = sandbox.checkpoint("first")
    assert add(sandbox, 1)[0] == 3
    sandbox.rollback("first")
    assert add(sandbox, 0) == (2, who)
    assert Sandbox.create(checkpoint=point.id).info().host == "a"  # which has the checkpoint
    sandbox.exec("torpor checkpoint own", check=True)
    assert sandbox.delete_checkpoint("own").by_guest
    assert sandbox.usage().active_seconds > 0
    assert fleet["b"].call("GET", "/usage") and fleet["b"].call("GET", "/console/overview")
    assert fleet["b"].call("POST", "/verify", {})["ok"]
    assert not fleet["b"].home.keepers()


def test_a_name_may_have_the_form_of_an_id(fleet):
    made = fleet.create_on("a", name="sbomgeneratorjob")
    command = {"command": "torpor id"}
    assert fleet["b"].call("POST", "/sandboxes/sbomgeneratorjob/exec", command)["stdout"] == f"{made.id}\n"


def test_a_forwarded_call_counts_once_against_the_rate_limit_of_the_owner(fleet):
    fleet["a"].stop()
    fleet["a"].start(TORPOR_RATE_LIMIT="2")
    sandbox = fleet.create_on("a", name="limited")
    key = fleet["a"].call("POST", "/keys", {"role": "admin"})["key"]
    with httpx.Client(base_url=fleet["b"].url, headers={"x-api-key": key}, timeout=120) as client:
        replies = (client.get("/v1/sandboxes/limited/usage") for _ in range(1000))
        allowed, refusal = next((n, reply) for n, reply in enumerate(replies) if reply.status_code != 200)
        assert allowed >= 20 and (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert client.get("/v1/whoami").status_code == 200
    for _ in range(40):  # forwarded from an owner's socket
        assert fleet["b"].call("GET", f"/sandboxes/{sandbox.id}/usage")


def test_the_owner_checks_the_key(fleet):
    sandbox = fleet.create_on("a")
    other = fleet["a"].call("POST", "/keys", {"role": "admin", "project": "other"})["key"]
    url = f"{fleet['b'].url}/v1/sandboxes/{sandbox.id}"
    assert httpx.get(url).status_code == 401
    assert httpx.get(url, headers={"authorization": f"Bearer {other}"}).status_code == 404
    agent = fleet["a"].call("POST", "/keys", {"role": "agent", "egress": []})["key"]
    assert httpx.get(f"{url}/processes", headers={"authorization": f"Bearer {agent}"}).status_code == 403


def test_signing_out_on_one_host_ends_the_session_on_all(fleet):
    code = fleet["a"].call("POST", "/console/sign-in")["code"]
    session = httpx.post(f"{fleet['b'].url}/console/session", json={"code": code}).json()["key"]
    with httpx.Client(headers={"authorization": f"Bearer {session}"}, timeout=60) as browser:
        with browser.stream("GET", f"{fleet['a'].url}/v1/events/follow") as stream:
            assert browser.post(f"{fleet['b'].url}/v1/console/sign-out").status_code == 204
            with pytest.raises(httpx.RemoteProtocolError):
                stream.read()
        assert [browser.get(f"{fleet[name].url}/v1/whoami").status_code for name in "ab"] == [401, 401]


def test_the_link_is_encrypted_and_takes_no_call_without_the_key(fleet):
    ((address,),) = fleet.database.query("SELECT address FROM hosts WHERE name = 'a'", "fleet")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(tuple(address.split(":")), 30)) as link:
        link.sendall(bytes(32))
        assert link.version() == "TLSv1.3" and link.recv(1) == b""


def test_by_default_a_host_serves_tls_and_still_reaches_the_others(fleet, monkeypatch):
    sandbox = fleet.create_on("a")
    fleet["b"].stop()
    fleet["b"].start(TORPOR_NO_TLS="false")
    (url,) = (host["url"] for host in fleet["a"].call("GET", "/hosts") if host["name"] == "b")
    assert url == f"https://{fleet['b'].address}:8420"
    monkeypatch.setenv("TORPOR_CA_FILE", str(fleet["b"].home.path / "ca.pem"))
    monkeypatch.setenv("TORPOR_URL", url)
    assert Sandbox.get(sandbox.id).exec("echo far").stdout == "far\n"


def test_a_websocket_reaches_the_owner(fleet):
    process = (sandbox := fleet.create_on("a")).spawn("sh", pty=True)
    url = f"{fleet['b'].url.replace('http', 'ws')}/v1/sandboxes/{sandbox.id}/processes/{process.id}/terminal"
    with connect(url, additional_headers={"authorization": f"Bearer {fleet.key}"}) as terminal:
        terminal.send(b"echo $((6 * 7))\n")
        seen = b""
        while b"42" not in seen:
            seen += message if isinstance(message := terminal.recv(60), bytes) else b""


def test_ssh_and_its_tunnels_reach_the_owner(fleet):
    sandbox = fleet.through("b", fleet.create_on("a"))
    sandbox.spawn(["python3", "-c", ECHO], service=True)
    with connected(sandbox) as ssh:
        assert ssh("cat", input=b"far").stdout == b"far"
        assert ssh.run("ssh", "-W", "localhost:7000", ssh.host, input=b"port").stdout == b"port"


def test_any_host_serves_the_listener_domain(fleet):
    sites = {}
    for name in "ab":
        sandbox = fleet.create_on(name)
        sandbox.files.write("/tmp/index.html", name)
        sandbox.spawn("python3 -m http.server -p HTTP/1.1 -d /tmp 8000")
        assert sandbox.listener(8000, public=True).url.startswith(f"http://8000-{sandbox.id}.{DOMAIN}")
        sites[name] = {"host": f"8000-{sandbox.id}.{DOMAIN}"}
    with httpx.Client(base_url=fleet["b"].url, timeout=60) as client:
        for name in "ababba":
            until(lambda: client.get("/", headers=sites[name]).text == name)  # noqa: B023
        assert [client.get("/", headers=sites[name]).text for name in "abaabb"] == list("abaabb")
        fleet["a"].call("POST", "/hosts/a/drain")
        assert httpx.get(fleet["a"].url, headers=sites["a"], timeout=60).text == "a"
        assert client.get("/", headers={"host": f"8000-sbnothing.{DOMAIN}"}).status_code == 404


def test_a_follower_hears_of_another_hosts_events(fleet):
    sandbox = fleet.create_on("a")
    with httpx.stream(
        "GET",
        f"{fleet['b'].url}/v1/events/follow?sandbox={sandbox.id}",
        headers={"x-api-key": fleet.key},
        timeout=60,
    ) as reply:
        lines = reply.iter_lines()
        assert "created" in next(lines)
        sandbox.terminate()
        assert any("terminated" in line for line in lines)


def test_two_hosts_make_one_sandbox_of_one_key_or_name(fleet):
    start = threading.Barrier(2)

    def create(name, body, key):
        start.wait(60)
        headers = {"x-api-key": fleet.key, "idempotency-key": key}
        return httpx.post(f"{fleet[name].url}/v1/sandboxes", json=body, headers=headers, timeout=120).json()[
            "id"
        ]

    with Threads(2) as pool:
        assert len(set(pool.map(lambda name: create(name, {}, "same"), "ab"))) == 1
        assert (
            len(set(pool.map(lambda name: create(name, {"name": "one", "if_exists": "get"}, name), "ab")))
            == 1
        )
    assert len(Sandbox.list()) == len(fleet["a"].home.keepers() | fleet["b"].home.keepers()) == 2


def test_a_secret_set_on_one_host_is_known_on_all(fleet):
    fleet.use("a")
    Secret.set("shared", "value", hosts=["api.test"], env="TOKEN")
    sandbox = fleet.create_on("b", secrets=["shared"])
    assert (placeholder := sandbox.exec("echo $TOKEN").stdout).strip() not in ("", "value")
    fleet.use("a")
    Secret.set("shared", "value", hosts=["api.test"], env="RENAMED")
    assert sandbox.exec("echo $RENAMED").stdout == placeholder


def test_quotas_hold_across_hosts(fleet):
    cli = fleet["a"].home.cli
    cli("quota", "set", "--running", "1", "--memory", "2GiB")
    try:
        first = fleet.create_on("a")
        with refused("quota_exceeded"):
            fleet.create_on("b")
        first.pause()
        with refused("quota_exceeded"):
            fleet.create_on("b", memory_mb=4096)
        second = fleet.create_on("b")
        with refused("quota_exceeded"):
            first.resume()
        cli("quota", "set", "--stored", "1KiB")
        with refused("quota_exceeded"):
            second.checkpoint()
        assert second.pause().state == "paused" and first.resume().state == "running"
        cli("quota", "set", "--memory", "64MiB")
        fleet["a"].call("POST", "/hosts/a/drain")
        assert (first.info().host, first.info().state) == ("b", "running")
    finally:
        cli("quota", "set", "--running", "none", "--memory", "none", "--stored", "none")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"TORPOR_OPERATOR_KEY": "ab" * 32}, "different operator key"),
        ({"TORPOR_OPERATOR_KEY": ""}, "TORPOR_OPERATOR_KEY"),
        ({"TORPOR_HOST_NAME": "a"}, "duplicate host name"),
        ({"TORPOR_DATABASE_URL": "postgresql://torpor:hidden@127.0.0.1:1/fleet"}, "database"),
        ({"TORPOR_DATABASE_URL": "mysql://torpor:hidden@127.0.0.1/fleet"}, "must be postgresql://"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "s3://torpor"),
        ({"TORPOR_ARCHIVE_URL": ""}, "shared storage"),
    ],
)
def test_a_wrong_setting_stops_the_daemon_at_start(fleet, settings, words):
    fleet["c"].launch(**settings)
    assert fleet["c"].daemon.wait(120) != 0
    log = fleet["c"].log()
    fleet["c"].destroy()
    assert words in log and "hidden" not in log and "Traceback" not in log
    assert fleet.states(fleet["a"])["a"] == "up"

import subprocess
import sys

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from support.waiting import until

import torpor

pytestmark = pytest.mark.slow


def native(sandbox):
    return torpor.Sandbox.get(sandbox.sandbox_id)


def reaches(sandbox, state):
    until(lambda: native(sandbox).info().state == state)


def everything(**options):
    pages, found = Sandbox.list(**options), []
    while pages.has_next and len(found) < 50:
        found += [each.sandbox_id for each in pages.next_items()]
    return found


def test_the_settings_work_in_a_shell_and_keep_their_key(home):
    script = f'eval "$({sys.executable} -m torpor e2b env)"; echo "$E2B_API_KEY ${{E2B_DEBUG-none}}"'
    said = subprocess.run(
        ["env", "E2B_DEBUG=1", "sh", "-c", script], capture_output=True, text=True, timeout=120
    )
    assert said.stdout.split() == [home.settings["E2B_API_KEY"], "none"]


def test_each_api_shows_the_sandboxes_of_the_other():
    odd = {"a b&c=d": "50% + é/?"}
    theirs, ours = Sandbox.create(metadata=odd, envs={"A": "1"}), torpor.Sandbox.create(labels={"k": "v"})
    assert native(theirs).info().labels == odd and native(theirs).exec("echo $A").stdout == "1\n"
    assert everything(limit=1) == [ours.id, theirs.sandbox_id] == everything(order="asc")[::-1]
    assert everything(query=SandboxQuery(metadata=odd)) == [theirs.sandbox_id]
    assert everything(query=SandboxQuery(template="base")) == everything()
    ours.stop()
    assert everything(query=SandboxQuery(state=[SandboxState.PAUSED])) == [ours.id]
    assert Sandbox.connect(ours.id, timeout=0).commands.run("echo $E2B_SANDBOX_ID").stdout == f"{ours.id}\n"
    assert theirs.get_metrics()[0].mem_used > 0
    assert theirs.kill() and not theirs.kill() and not theirs.is_running()
    with pytest.raises(SandboxNotFoundException):
        theirs.get_info()


def test_a_timeout_kills_and_ends_a_command(sandbox):
    command, before = sandbox.commands.run("sleep 600", background=True, timeout=0), sandbox.get_info().end_at
    sandbox.connect(timeout=5)
    assert sandbox.get_info().end_at == before
    sandbox.set_timeout(0)
    with pytest.raises(TimeoutException, match="end of life"):
        command.wait()
    assert native(sandbox).info().reason == "its timeout ran out"


def test_a_timeout_waits_out_a_pause_and_outlives_the_daemon(home, sandbox):
    command = sandbox.commands.run("sleep 600", background=True, timeout=0)
    witness = Sandbox.create(lifecycle={"on_timeout": "pause"})
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    with pytest.raises(TimeoutException):
        command.wait()
    witness.set_timeout(3)
    home.stop_daemon()
    home.start_daemon()
    reaches(witness, "paused")
    assert [each.pid for each in sandbox.connect(timeout=900).commands.list()] == [command.pid]
    info = sandbox.get_info()
    assert (info.end_at - info.started_at).total_seconds() > 900


@pytest.mark.parametrize(
    ("lifecycle", "state"),
    [
        ({"on_timeout": "pause", "auto_resume": True}, "sleeping"),
        ({"on_timeout": {"action": "pause", "keep_memory": False}}, "stopped"),
    ],
)
def test_a_timeout_can_pause(lifecycle, state):
    sandbox = Sandbox.create(lifecycle=lifecycle)
    sandbox.files.write("note", "kept")
    sandbox.set_timeout(0)
    reaches(sandbox, state)
    assert sandbox.get_info().state == SandboxState.PAUSED
    if state == "stopped":
        assert not sandbox.is_running()
        sandbox.connect()
    assert sandbox.files.read("note") == "kept"
    info = sandbox.get_info()
    assert info.state == SandboxState.RUNNING and (info.end_at - info.started_at).total_seconds() > 300


def test_forks_and_snapshots(sandbox):
    sandbox.files.write("note", "first")
    first = sandbox.create_snapshot(name="point")
    sandbox.files.write("note", "second")
    second, (fork,) = sandbox.create_snapshot(name="point"), sandbox.fork(timeout=100)
    # A native copy has no timeout, as it has no ttl.
    copy = Sandbox.get_info(native(sandbox).fork()[0].id)
    assert (copy.end_at - copy.started_at).days > 365
    sandbox.kill()
    copies = fork, Sandbox.create(first.snapshot_id), Sandbox.create("point")
    assert [each.files.read("note") for each in copies] == ["second", "first", "second"]
    pages = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id, limit=1)
    assert [pages.next_items()[0].snapshot_id for _ in "ab"] == [second.snapshot_id, first.snapshot_id]
    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (first, second, second)] == [
        True,
        True,
        False,
    ]


def test_a_name_that_could_mean_two_things_deletes_neither(sandbox, http, key):
    first, second = (each.create_snapshot(name="twin").snapshot_id for each in (sandbox, Sandbox.create()))
    native(sandbox).exec("torpor checkpoint guests", check=True)
    assert [each.names for each in Sandbox.list_snapshots(sandbox.sandbox_id).next_items()] == [["twin"]]
    http.headers["x-api-key"] = key()
    assert [http.delete(f"/templates/{name}").status_code for name in ("twin", "guests")] == [409, 404]
    for name in ("twin", first):
        torpor.Image.base().build(name=name)
    assert native(Sandbox.create(first)).info().checkpoint_id == first
    statuses = [
        http.delete(f"/templates/{each}").status_code for each in (first, "twin", second, "twin", first)
    ]
    assert statuses == [204, 409, 204, 204, 204]


def test_keys_roles_and_projects(home, key, http):
    agent = key("agent", name="worker")
    sandbox = Sandbox.create(api_key=agent)
    sandbox.files.write("note", "mine")
    assert {e.actor for e in native(sandbox).events() if e.kind in ("created", "file_changed")} == {"worker"}
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    assert everything(api_key=(stranger := key(project="other"))) == []
    assert not Sandbox.kill(sandbox.sandbox_id, api_key=stranger)
    seen = http.get(f"/sandboxes/{sandbox.sandbox_id}", headers={"x-api-key": (reviewer := key("reviewer"))})
    assert seen.status_code == 200 and "Token" not in seen.text
    with pytest.raises(SandboxException, match="403"):
        Sandbox.connect(sandbox.sandbox_id, api_key=reviewer)

    link = sandbox.download_url("note")
    assert http.get(link).text == "mine"
    home.cli("key", "revoke", "worker")
    assert http.get(link).status_code == 401
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"network": {"egressProxy": {"address": "proxy.test:1080"}}}, 400, "egressProxy"),
        ({"network": {"dnsServers": ["127.0.0.1"]}}, 400, "dnsServers"),
        ({"network": {"httpsPorts": [443]}}, 400, "httpsPorts"),
        ({"network": {"denyOut": ["api.test"]}}, 400, "not domains"),
        ({"iam": {"tokens": {"a": {}}}}, 400, "iam"),
        ({"gpu": True}, 400, "does not support the option gpu"),
        ({"timeout": -1}, 400, "timeout"),
        ({"autoResume": {"enabled": True}}, 400, "autoResume"),
        ({"templateID": "nothing"}, 404, "'nothing' not found"),
    ],
)
def test_what_cannot_be_done_is_refused_in_their_format(home, http, body, status, words):
    reply = http.post("/v2/sandboxes", json=body, headers={"x-api-key": home.settings["E2B_API_KEY"]})
    assert reply.status_code == reply.json()["code"] == status and words in reply.json()["message"]
    assert everything() == []


def test_an_idempotency_key_makes_one_sandbox(home, http):
    headers = {"x-api-key": home.settings["E2B_API_KEY"], "idempotency-key": "once"}
    first, second = (http.post("/sandboxes", json={}, headers=headers).json() for _ in "ab")
    assert first == second and everything() == [first["sandboxID"]]

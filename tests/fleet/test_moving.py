"""Placement and draining: sandboxes change hosts with their processes alive."""

import json
import signal

import httpx
import pytest
from support.counter import add, start_counter
from support.threads import Threads
from support.waiting import refused, until

from torpor import Sandbox, Volume

pytestmark = pytest.mark.slow

FULL = {"TORPOR_MEMORY_BUDGET": "1MiB"}


def restart(member, **settings):
    """Within its lease, so it keeps its sandboxes."""
    member.stop(signal.SIGKILL)
    member.start(TORPOR_LEASE="300", **settings)


def test_a_drain_moves_all_but_those_with_a_volume(fleet):
    running, paused = fleet.create_on("a"), fleet.create_on("a")
    Volume.create("data")
    bound = fleet.use("b") or Sandbox.create(volumes={"/data": "data"})
    assert bound.info().host == "a"
    (_, who), (_, other) = start_counter(running), start_counter(paused)
    paused.pause()
    with Threads(1) as pool:
        waiting = pool.submit(
            running.exec, "touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.2; done; echo went"
        )
        until(lambda: running.files.exists("/tmp/begun"))
        done = fleet["b"].home.cli("hosts", "drain", "a", "--json", check=False)
        assert (running.info().host, running.info().state) == ("b", "running")
        running.files.write("/tmp/go", "")
        assert waiting.result(60).stdout == "went\n"
    report = json.loads(done.stdout)
    assert done.returncode == 1 and [(each["sandbox_id"], each["code"]) for each in report["stuck"]] == [
        (bound.id, "volume_here")
    ]
    assert {each["sandbox_id"] for each in report["moved"]} == {running.id, paused.id}
    assert (paused.info().host, paused.info().state) == ("b", "paused") and len(
        fleet["a"].home.keepers()
    ) == 1
    paused.resume()
    assert (add(running, 1), add(paused, 1)) == ((1, who), (1, other))
    assert (
        fleet["b"].home.cli("hosts", "drain", "a", check=False).stdout.splitlines()[0].endswith("this host")
    )
    assert {h["name"]: h["state"] for h in fleet["a"].home.json("hosts")}["a"] == "draining"
    assert (fleet.use("a") or Sandbox.create()).info().host == "b"
    assert fleet["b"].call("PATCH", "/volumes/data", {"size_mb": 1})["size_mb"] == 1
    assert "No space" in bound.exec("head -c 2M /dev/zero > /data/f").stderr
    assert 0 < fleet["b"].call("GET", "/volumes/data/usage")["used_bytes"] <= 1 << 20
    bound.terminate()
    assert fleet["b"].call("DELETE", "/volumes/data")["name"] == "data"


def test_a_mount_keeps_a_sandbox_on_its_owners_host(fleet, tmp_path):
    (tmp_path / "note").write_text("here")
    (tmp_path / "link").symlink_to(tmp_path)
    made = fleet["a"].call("POST", "/sandboxes", {"mounts": {"/work": f"{tmp_path}/link"}})
    bound = fleet.use("b") or Sandbox.get(made["id"])
    copy = Sandbox.get(fleet["b"].call("POST", "/sandboxes", {"checkpoint": bound.checkpoint().id})["id"])
    assert (bound.info().host, copy.info().host, copy.files.read_text("/work/note")) == ("a", "a", "here")
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        fleet["b"].call("PATCH", f"/sandboxes/{bound.id}", {"mounts": {"/other": str(tmp_path)}})
    report = json.loads(fleet["b"].home.cli("hosts", "drain", "a", "--json", check=False).stdout)
    assert {each["sandbox_id"] for each in report["stuck"]} == {bound.id, copy.id}


def test_a_rolling_restart_loses_nothing(fleet):
    fleet.use("a")
    Volume.create("kept")
    made = fleet.create_on("a"), fleet.create_on("a", volumes={"/data": "kept"})
    fleet.use("a", "b")
    sandboxes = [Sandbox.get(each.id) for each in made]
    known = [start_counter(sandbox)[1] for sandbox in sandboxes]
    for count, name in enumerate("ab", 1):
        assert fleet[name].stop() == 0 and not fleet[name].home.keepers()
        assert add(sandboxes[0], 1) == (count, known[0])
        fleet[name].start()
    assert add(sandboxes[1], 1) == (1, known[1]) and sandboxes[1].info().host == "a"


def test_a_full_host_passes_on_creates_resumes_and_forks(fleet):
    restart(fleet["a"])
    restart(fleet["b"])
    paused, source = fleet.create_on("a"), fleet.create_on("a")
    (_, who), (_, parent) = start_counter(paused), start_counter(source)
    paused.pause("disk")
    restart(fleet["a"], **FULL)
    assert Sandbox.create().info().host == "b"
    assert paused.resume().host == "b" and add(paused, 1) == (1, who)
    (fork,) = source.fork()
    assert (source.info().host, fork.info().host) == ("a", "b") and add(fork, 5) == (5, parent)

    restart(fleet["b"], **FULL)
    until(
        lambda: (
            not any(host["free_bytes"] for host in fleet["a"].call("GET", "/hosts") if host["state"] == "up")
        )
    )
    with refused("host_full") as caught:
        Sandbox.create()
    assert caught.value.retryable

    restart(fleet["a"])
    fork.promote()
    assert add(source, 0) == (5, parent)


def test_two_hosts_resume_one_sandbox_at_once(fleet):
    fleet["c"].start()
    _, who = start_counter(sandbox := fleet.create_on("c"))
    sandbox.pause("disk")
    fleet["c"].lose()
    handles = [fleet.through(name, sandbox) for name in "ab"]
    with Threads(2) as pool:
        assert len({info.instance_id for info in pool.map(lambda handle: handle.resume(), handles)}) == 1
    assert [add(handle, 1) for handle in handles] == [(1, who), (2, who)]
    assert len(fleet["a"].home.keepers() | fleet["b"].home.keepers()) == 1
    assert [event.kind for event in handles[0].events()].count("resumed") == 1


def test_a_deadline_is_met_once_after_a_move(fleet):
    sandbox = fleet.create_on("a")
    folder = fleet["a"].home.path / "checkpoints" / sandbox.pause("disk").checkpoint_id
    assert folder.exists()
    fleet["a"].call("PATCH", f"/sandboxes/{sandbox.id}", {"ttl": 5})
    fleet["a"].call("POST", "/hosts/a/drain")
    until(lambda: sandbox.info().state == "terminated")
    assert [event.kind for event in sandbox.events()].count("terminated") == 1
    until(lambda: not folder.exists())
    assert fleet["b"].call("POST", "/gc", {})["removed_checkpoints"] > 0

"""What users do with any sandbox, on a microVM."""

import hashlib
import json
import time

import pytest
from support.asking import pending
from support.commands import out
from support.counter import add, start_counter
from support.counting import EGRESS, CountingServer
from support.damage import flip, own_pack
from support.machines import SIZE, create
from support.sites import get, serving, websocket
from support.threads import Threads
from support.waiting import refused, until

from torpor import Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_process_goes_on_after_a_pause_to_each_tier_and_a_new_daemon(home, sandbox):
    _, who = start_counter(sandbox)
    for count, tier in enumerate(("memory", "disk", "archive"), 1):
        sandbox.files.write("tier", tier)
        assert sandbox.pause(tier).tier == tier
        if tier == "memory":
            home.kill_daemon()
        sandbox.resume()
        assert add(sandbox, 1) == (count, who)
        assert sandbox.files.read("tier") == tier.encode()
    home.kill_daemon()
    assert add(sandbox, 1) == (4, who)


def test_forks_and_rollbacks(sandbox):
    _, who = start_counter(sandbox)
    sandbox.files.write("note", "before")
    point = sandbox.checkpoint()
    add(sandbox, 1)
    sandbox.files.write("note", "after")
    forks = sandbox.fork(2)
    assert [add(fork, amount) for fork, amount in zip(forks, (10, 20), strict=True)] == [(11, who), (21, who)]
    assert [out(fork, "hostname") for fork in forks] == [fork.id for fork in forks]
    sandbox.rollback(point)
    assert (add(sandbox, 0), sandbox.files.read("note")) == ((0, who), b"before")
    assert forks[0].files.read("note") == b"after"


def test_no_process_of_a_fork_runs_before_its_clock_and_randomness_are_renewed(sandbox):
    program = """
import os, time
print(flush=True)
last = time.time()
while (now := time.time()) < last + 10:
    last = now
    time.sleep(0.02)
print(os.urandom(16).hex(), flush=True)
"""
    process = sandbox.spawn(["python3", "-c", program], name="watcher")
    next(process.output())
    sandbox.pause("disk")
    until(lambda: time.time() > sandbox.info().changed_at + 10)
    drawn = {fork.process("watcher").wait(120).stdout.strip() for fork in sandbox.fork(2)}
    assert [len(each) for each in drawn] == [32, 32]


def test_an_approval(sandbox):
    with Threads() as pool:
        running = pool.submit(sandbox.exec, "x=$$; torpor ask Go? -- echo inside; test $x = $$", timeout=600)
        asked = pending(sandbox)
        sandbox.sleep("disk")
        asked.approve()
        assert (running.result(300).stdout, running.result().exit_code) == ("inside\n", 0)


def test_traffic_wakes_it_and_a_websocket_survives(home):
    sandbox, web = serving(**SIZE, ready_timeout=300)
    with websocket(web) as connection:
        connection.send("before")
        assert connection.recv(120) == "1 before"
        sandbox.sleep("disk")
        assert get(web, "/page").text == "<h1>inside</h1>"
        sandbox.sleep("disk")
        connection.send("after")
        assert connection.recv(120) == "2 after"


def test_only_the_listed_hosts_are_reached(home):
    sandbox = create(egress=EGRESS)
    with CountingServer() as server:
        assert out(sandbox, f"curl -s -d proxied {server.url}") == "reply 1"
        direct = f"seq 100000 | curl -s --noproxy '*' -H Expect: --data-binary @- {server.url}"
        assert out(sandbox, direct) == "reply 2"
        assert server.seen == ["proxied", "".join(f"{number}\n" for number in range(1, 100001))]
        assert "unlisted.test:80 is refused" in out(sandbox, "curl -s http://unlisted.test/")
        sandbox.set_egress(["listed.test"])
        assert sandbox.exec(f"curl -sf --noproxy '*' -d denied {server.url}").exit_code
        assert len(server.seen) == 2


def test_a_dead_machine_is_recovered(home):
    sandbox = create(recover=True)
    _, who = start_counter(sandbox)
    sandbox.checkpoint()
    add(sandbox, 3)
    out(sandbox, "echo once >> log")
    home.kill_guest(sandbox)
    assert sandbox.files.read("log") == b"once\n"
    assert add(sandbox, 1) == (4, who)


def test_the_guests_kernel_keeps_the_limits(sandbox):
    sandbox.update(memory_mb=128)
    done = sandbox.exec(["python3", "-c", "b'x' * (160 << 20)"], timeout=300)
    assert (done.exit_code, done.killed_for, "128 MiB of memory" in done.reason) == (137, None, True)
    event = until(lambda: [each for each in sandbox.events() if each.kind == "out_of_memory"])[0]
    assert (event.data["command"], event.data["memory_mb"]) == ("python3", 128)
    assert "No space left" in sandbox.exec("fallocate -l 300M big").stderr
    with refused("memory_fixed"):
        sandbox.update(memory_mb=512)


def test_a_checkpoint_names_its_machine_and_is_never_changed_or_misused(home, sandbox):
    assert "no security boundary" in sandbox.info().warning
    point = sandbox.checkpoint(name="kept")
    folder = home.path / "checkpoints" / point.id
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["details"]["machine_type"] == "pc-q35-10.0"
    assert point.size_bytes < manifest["files"]["memory"]["size"]

    def digests():
        return {path.name: hashlib.sha1(path.read_bytes()).digest() for path in folder.iterdir()}

    Sandbox.create(checkpoint=point).terminate()  # which makes its ready copy
    before = digests()
    with refused("invalid_argument") as caught:
        Sandbox.create(checkpoint=point, runtime="gvisor")
    assert "runtime='microvm'" in str(caught.value)
    out(copy := Sandbox.create(checkpoint=point), "echo changed > note; sync")
    copy.terminate()
    assert digests() == before
    flip(own_pack(folder))
    with refused("checkpoint_damaged"):
        Sandbox.create(checkpoint=point)
    assert home.cli("verify", check=False).returncode


def test_a_shutdown_keeps_the_processes_of_running_and_paused_machines(home):
    running, paused = machines = create(), create()
    counters = [start_counter(each)[1] for each in machines]
    paused.pause(wait=False)
    assert home.shut_down() == set()
    assert paused.info().state == "paused"
    until(lambda: running.info().state == "running")
    paused.resume()
    assert [add(each, 1) for each in machines] == [(1, who) for who in counters]

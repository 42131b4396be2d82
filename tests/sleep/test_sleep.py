import time

import pytest
from support.sites import dial, get, kinds, serving, websocket
from support.threads import Threads
from support.waiting import refused, until

from torpor import Sandbox


def asleep(sandbox):
    return until(lambda: sandbox.info().state == "sleeping")


def stays_awake(sandbox, seconds, meanwhile=lambda: None):
    """Sets a timeout of half that time."""
    meanwhile()
    sandbox.update(idle_timeout=seconds / 2)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        meanwhile()
        time.sleep(0.1)
    assert kinds(sandbox, "slept") == []
    return sandbox.info().awake_because


def test_wake_after_wakes_it_from_disk_across_a_daemon_kill(new_home):
    home, sandbox = new_home(), Sandbox.create()
    with refused("invalid_duration"):
        sandbox.sleep(wake_after=-1)
    info = sandbox.sleep("disk", wake_after=2)
    assert (info.state, info.tier, info.saved) == ("sleeping", "disk", True)
    home.kill_daemon()
    (woke,) = until(lambda: kinds(sandbox, "woke"))
    assert woke.data["why"] == "timer" and woke.at >= info.wake_at


def test_an_early_wake_cancels_the_timer(sandbox):
    sandbox.sleep(wake_after=600)
    assert sandbox.exec("echo up").stdout == "up\n" and sandbox.info().wake_at is None
    sandbox.sleep(wake_after=600)
    assert sandbox.pause().wake_at is None


def test_calls_that_already_wait_neither_block_a_sleep_nor_end_it(sandbox):
    loop = "touch /tmp/$$.began; until [ -e /tmp/go ]; do sleep 0.1; done; echo done"
    process = sandbox.spawn(loop)
    with Threads(3) as threads:
        waits = [
            threads.submit(lambda: process.wait().stdout),
            threads.submit(lambda: b"".join(chunk.data for chunk in process.output()).decode()),
            threads.submit(lambda: time.sleep(1) or sandbox.exec(loop).stdout),
        ]
        until(lambda: sandbox.exec("ls /tmp").stdout.count("began") == 2)
        sandbox.sleep("disk")
        time.sleep(1)
        state = sandbox.info().state
        sandbox.exec("touch /tmp/go")
        assert state == "sleeping" and [each.result() for each in waits] == ["done\n"] * 3


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_torpor_sleep_returns_after_the_wake(sandbox, tier):
    assert sandbox.exec(f"torpor sleep 1s --tier {tier} && echo on").stdout == "on\n"
    (slept,), (woke,) = kinds(sandbox, "slept"), kinds(sandbox, "woke")
    assert (slept.actor, woke.data) == ("guest", {"tier": tier, "why": "timer"})


def test_torpor_sleep_without_a_time_waits_for_a_call_and_is_not_repeated_in_a_fork(sandbox):
    assert "not a duration" in sandbox.exec("torpor sleep soon").stderr
    assert "wake_after" in sandbox.exec("torpor sleep 9999w").stderr
    sandbox.spawn("torpor sleep --tier disk; echo on", name="napper")
    asleep(sandbox)
    (fork,) = sandbox.fork()
    assert fork.process("napper").wait(60).stdout == sandbox.process("napper").wait(60).stdout == "on\n"
    assert (len(kinds(sandbox, "slept")), len(kinds(fork, "slept"))) == (1, 0)


def test_a_handler_can_put_its_own_sandbox_to_sleep(home):
    sandbox, web = serving()
    with Threads(1) as threads:
        response = threads.submit(get, web, "/nap")
        asleep(sandbox)
        time.sleep(0.5)
        assert sandbox.info().state == "sleeping"
        sandbox.resume()
        assert response.result().status_code == 200


def test_services_terminals_silent_connections_and_polling_do_not_keep_it_awake(home):
    sandbox, web = serving()
    sandbox.spawn(pty=True)
    sandbox.spawn(["python3", "-c", "import time\nfor _ in range(999): time.sleep(0.2)"], service=True)
    with websocket(web) as connection, dial(sandbox.listener(3001, tcp=True)):
        sandbox.update(idle_timeout=1)
        asleep(sandbox)
        until(lambda: sandbox.info().saved)
        assert kinds(sandbox, "slept")[0].data["why"] == "idle"
        connection.send("hello")
        assert connection.recv(60) == "1 hello"
        until(lambda: len(kinds(sandbox, "slept")) == 2)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python3 -c 'import time\nwhile time.monotonic(): pass' crunch", "crunch"),
        ("while :; do /bin/true; done", ""),
    ],
)
def test_a_silent_computation_keeps_it_awake_and_is_named(sandbox, command, named):
    process = sandbox.spawn(command, timeout=10)
    because = stays_awake(sandbox, 4)
    assert named in because and "of a CPU" in because
    process.kill()
    asleep(sandbox)
    assert sandbox.info().awake_because is None


def test_a_pending_exec_and_an_unanswered_request_keep_it_awake(home):
    sandbox, web = serving()
    with Threads(1) as threads:
        waiting = threads.submit(lambda: (sandbox.exec("sleep 3"), get(web, "/slow/4")))
        until(lambda: "a pending exec" in (sandbox.info().awake_because or ""))
        sandbox.update(idle_timeout=2)
        until(lambda: "a request to port 3000" in (sandbox.info().awake_because or ""))
        assert waiting.result()[1].status_code == 200 and kinds(sandbox, "woke") == []
    asleep(sandbox)


def test_traffic_and_typing_keep_it_awake(home):
    sandbox, web = serving()
    with websocket(web) as connection:
        assert "inbound traffic" in stays_awake(
            sandbox, 5, lambda: connection.send("x") or connection.recv(60)
        )
    terminal = sandbox.spawn("cat", pty=True)
    assert "terminal input" in stays_awake(sandbox, 5, lambda: terminal.write("x"))


def test_without_a_timeout_it_never_sleeps_and_a_new_one_applies_at_once(home):
    sandbox = Sandbox.create(idle_timeout=None)
    time.sleep(1)
    assert sandbox.info().state == "running"
    sandbox.update(idle_timeout=0.5)
    asleep(sandbox)

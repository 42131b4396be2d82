"""A planned shutdown: every process of the home is signalled at once, and the next daemon carries on."""

import os
import signal
import subprocess

import pytest
from support.commands import out
from support.counter import add, start_counter
from support.homes import TORPOR, descendants
from support.ordinary import OrdinaryHome
from support.waiting import until

from torpor import Sandbox, Volume

# It would print any signal that reached it, and its loop keeps the runtime making new host processes.
WITNESS = "trap 'echo TERM' TERM; trap 'echo HUP' HUP; while /bin/true; do sleep 0.01; done"


def state(sandbox):
    return sandbox.info().state


def test_each_sandbox_comes_back_as_it_was(new_home):
    home = new_home(TORPOR_POOL_SIZE="1")
    *running, paused, sleeping = sandboxes = [Sandbox.create() for _ in range(7)]
    counters = [start_counter(sandbox)[1] for sandbox in sandboxes]
    sleeping.sleep()
    paused.pause(wait=False)

    assert home.shut_down() == set()
    until(lambda: all(state(sandbox) == "running" for sandbox in running))  # which wakes nothing
    assert (state(paused), state(sleeping)) == ("paused", "sleeping")
    paused.resume()
    assert [add(sandbox, 1) for sandbox in sandboxes] == [(1, who) for who in counters]
    assert "no sandbox is left in memory" in home.log() and '"level": "error"' not in home.log()


def test_an_ordinary_users_guest_outlasts_the_signals_and_sees_none(shared_home):
    with OrdinaryHome(like=shared_home) as home:
        Volume.create("data")
        sandbox = Sandbox.create(volumes={"/data": "data"})  # with a volume, it has the owners' helper too
        _, who = start_counter(sandbox)
        witness = sandbox.spawn(WITNESS, name="witness")
        instance = sandbox.info().instance_id

        home.signal_processes(daemon=False)
        assert sandbox.exec("touch /data/file && stat -c %U /data/file").stdout == "user\n"
        assert sandbox.exec("trap 'echo own' TERM; kill $$").stdout == "own\n"
        assert sandbox.info().instance_id == instance

        assert home.shut_down() == set()
        assert add(sandbox, 1) == (1, who)
        assert (witness.info().state, witness.info().output_end) == ("running", 0)


@pytest.mark.parametrize(("autosave", "count"), [("60s", 5), ("off", 1)])
def test_the_files_of_all_are_saved_before_any_memory(new_home, autosave, count):
    home = new_home(TORPOR_AUTOSAVE=autosave)
    sandboxes = [Sandbox.create() for _ in range(count)]
    for sandbox in sandboxes:
        out(sandbox, f"echo {sandbox.id} > work")
    home.crash_at("guest-frozen")  # as if the host's patience had run out at the first save of memory
    home.shut_down()
    assert home.has_crashed()
    for sandbox in sandboxes:
        until(lambda each=sandbox: state(each) == "failed")  # a new daemon answers while it records that
        assert "it had failed" in sandbox.start().warning
        assert out(sandbox, "cat work") == sandbox.id


@pytest.mark.parametrize("asleep", [False, True])
def test_a_deleted_open_file_on_a_volume_costs_that_sandbox_no_files(new_home, asleep):
    home = new_home()
    Volume.create("data")
    holder, other = Sandbox.create(volumes={"/data": "data"}), Sandbox.create()
    _, who = start_counter(other)
    unsavable = "exec 3> /data/a; ln /data/a /data/b; rm /data/a"  # on any build, since it has another name
    holder.spawn(f"{unsavable}; echo kept | tee /data/work > work; sleep 600")
    until(lambda: holder.exec("test -s work").exit_code == 0)
    instance = (holder.sleep(wait=False) if asleep else holder.info()).instance_id

    assert home.shut_down() == {instance}
    assert f"left in memory: {holder.id}" in home.log()
    assert add(other, 1) == (1, who)
    holder.start()
    assert out(holder, "cat work /data/work").split() == ["kept", "kept"]


def test_guests_that_do_not_answer_hold_up_no_other(new_home):
    home = new_home()
    *silent, other = sandboxes = [Sandbox.create() for _ in range(5)]
    counters = [start_counter(sandbox)[1] for sandbox in sandboxes]
    other.spawn(["python3", "-c", "import time; held = b'x' * (30 << 20); time.sleep(600)"])  # so it is last
    keepers = {each: home.keepers()[each] for each in (sandbox.info().instance_id for sandbox in silent)}
    stopped = [pid for keeper in keepers.values() for pid in descendants(keeper)]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    os.kill(home.pid, signal.SIGTERM)
    until(lambda: home.keepers() == keepers)

    for pid in stopped:
        os.kill(pid, signal.SIGCONT)
    assert [add(sandbox, 1) for sandbox in sandboxes] == [(1, who) for who in counters]
    assert not keepers.keys() & home.keepers()


@pytest.mark.parametrize("how", ["daemon stop", "SIGHUP"])
def test_daemon_stop_leaves_the_guest_and_a_lost_terminal_saves_it(new_home, how):
    home = new_home()
    with subprocess.Popen([*TORPOR, "serve"]) as serve:
        try:
            until(lambda: home.pid == serve.pid)
            sandbox = Sandbox.create()
            _, who = start_counter(sandbox)
            instance = sandbox.info().instance_id
            if how == "daemon stop":
                home.cli("daemon", "stop")
            else:
                serve.send_signal(signal.SIGHUP)
            assert serve.wait(60) == 0
        finally:
            serve.kill()
    assert set(home.keepers()) == (set() if how == "SIGHUP" else {instance})
    assert add(sandbox, 1) == (1, who)


def test_a_guest_that_no_daemon_can_save_does_not_hold_up_the_shutdown(new_home):
    home = new_home()
    Sandbox.create()
    home.stop_daemon()
    home.signal_processes()
    until(lambda: not home.keepers())

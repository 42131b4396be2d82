"""A planned shutdown: every process of the home is signalled at once, and the next daemon carries on."""

import signal
import subprocess

import pytest
from support.counter import add, start_counter
from support.homes import TORPOR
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
    assert '"level": "info"' in home.log() and '"level": "error"' not in home.log()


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


@pytest.mark.parametrize("how", ["daemon stop", "SIGINT", "SIGHUP"])
def test_only_a_shutdowns_signals_disturb_a_sandbox(new_home, how):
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
                serve.send_signal(signal.Signals[how])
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

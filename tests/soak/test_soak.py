"""The soak still runs, and its checks can fail. The long runs themselves stay out of the suite."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from support.counting import CountingServer
from support.generated import ROOT

from soak import BrokenPromiseError, census, deaths, mix, month, operations
from soak.world import World
from torpor import Sandbox


def soak(out, *arguments):
    # A suite's machine may lack cgroup v1, and these runs are a few calls long.
    command = [ROOT / "scripts/soak", *arguments, "--no-caps", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    return done, json.loads((out / "counts.json").read_text())


@pytest.mark.slow
@pytest.mark.long
def test_thirty_days(new_home):
    month.run(new_home(**month.SETTINGS), report := mock.Mock())
    assert report.update.call_args.kwargs["resting_seconds"] == 30 * 86400


@pytest.mark.stress
def test_a_tiny_mix(shared_home, tmp_path):
    done, counts = soak(tmp_path, "mix", "--cycles", "5", "--victims", "client", "--time", "240")
    assert done.returncode == 0, done.stderr
    assert counts["passed"] and counts["clean_at"] >= 5 and counts["kills"] >= 1


@pytest.mark.stress
def test_a_tiny_swarm(shared_home, tmp_path):
    done, counts = soak(
        tmp_path, "swarm", "--agents", "2", "--turns", "3", "--think", "0.4", "--tokens", "9", "--review", "0"
    )
    assert done.returncode == 0, done.stderr
    assert (counts["model_calls"], counts["approvals"]) == (6, 2)


@pytest.mark.stress
def test_a_run_that_overstays_fails_and_leaves_no_process(shared_home, tmp_path):
    done, counts = soak(tmp_path, "swarm", "--agents", "1", "--think", "1h", "--time", "5")
    assert (done.returncode, counts["passed"]) == (1, False)
    assert not Path(counts["home"]).exists()
    assert subprocess.run(
        ["grep", "-qsF", "-f-", *Path("/proc").glob("[0-9]*/cmdline")], input=counts["home"].encode()
    ).returncode


def test_the_steps_grow():
    assert [mix.steps_to(each) for each in (5, 150, 2500)] == [[5], [20, 50, 150], [*mix.STEPS, 2000, 2500]]


@pytest.fixture
def world(new_home):
    with CountingServer() as server:
        world = World(new_home(), server, seed=0)
        operations.admit(world, operations.Box(Sandbox.create(), recover=False))
        operations.write(world, world.boxes[0])
        yield world


def test_the_model_notices_what_is_lost(world):
    (box,) = world.boxes
    whole = box.sandbox.checkpoint()
    for damage in ("cat /dev/null > ledger", "echo x > blob", "echo 9 > /dev/shm/in; head -1 /dev/shm/out"):
        box.check()
        box.sandbox.exec(damage, check=True)
        with pytest.raises(BrokenPromiseError, match="the contents"):
            box.check()
        box.sandbox.rollback(whole)
    box.sandbox.pause()
    with pytest.raises(BrokenPromiseError, match="the list of sandboxes"):
        world.check_records()
    box.sandbox.resume()
    box.recover = True  # which the real one is not
    with pytest.raises(BrokenPromiseError, match="failed, and need not have"):
        deaths.kill_host(world)


def test_the_model_holds_a_shutdown_and_a_power_cut_to_their_promises(world):
    (box,) = world.boxes
    deaths.shut_host_down(world)
    operations.linger(world, box)
    kept = box.contents.files()
    deaths.kill_host(world)
    assert box.contents.files() == kept
    box.sandbox.exec("cat /dev/null > ledger", check=True)
    box.sandbox.checkpoint()
    with pytest.raises(BrokenPromiseError, match="started with"):
        deaths.kill_host(world)


def test_the_census_notices_what_is_left(world):
    baseline = census.take(world.home, os.getpid())
    Sandbox.create().checkpoint()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE), pytest.raises(BrokenPromiseError) as caught:
        census.return_to(baseline, world.home, os.getpid(), seconds=0)
    for resource in ("processes", "descriptors", "folders", "disk_bytes"):
        assert resource in str(caught.value)

import os

import pytest
from support.counter import add, start_counter
from support.damage import flip, largest, own_pack
from support.disks import fill, on_a_small_disk
from support.waiting import refused, until

from torpor import Sandbox

HARMS = {
    "altered": flip,
    "truncated": lambda path: os.truncate(path, 4096),
    "missing": os.unlink,
    "recipe": lambda path: flip(path.with_name("pages.img.recipe")),
    "manifest": lambda path: flip(path.with_name("manifest.json")),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_never_runs(home, sandbox, harm):
    _, who = start_counter(sandbox)
    good = sandbox.checkpoint()
    HARMS[harm](own_pack(home.path / "checkpoints" / sandbox.pause(tier="disk").checkpoint_id))
    for call in (sandbox.resume, sandbox.fork):
        with refused("checkpoint_damaged") as caught:
            call()
        assert sandbox.id in str(caught.value) and not caught.value.retryable
    assert (sandbox.info().state, Sandbox.list(state="running")) == ("paused", [])
    if harm == "altered":
        sandbox.rollback(good)
        assert add(sandbox, 1) == (1, who)
    assert sandbox.terminate().state == "terminated"


def test_a_rollback_to_damage_leaves_the_sandbox_running(home, sandbox):
    _, who = start_counter(sandbox)
    checkpoint = sandbox.checkpoint()
    add(sandbox, 4)
    flip(own_pack(home.path / "checkpoints" / checkpoint.id))
    with refused("checkpoint_damaged"):
        sandbox.rollback(checkpoint)
    assert add(sandbox, 0) == (4, who)


def test_a_guest_in_memory_is_not_traded_for_a_damaged_checkpoint(home, sandbox):
    _, who = start_counter(sandbox)
    flip(own_pack(home.path / "checkpoints" / sandbox.pause().checkpoint_id))
    sandbox.pause(tier="disk")
    sandbox.resume()
    assert add(sandbox, 1) == (1, who)


@pytest.mark.slow
def test_a_damaged_image_is_reported_and_then_replaced(new_home):
    home = new_home(like=None)
    sandbox = Sandbox.create()
    _, who = start_counter(sandbox)
    sandbox.pause(tier="disk")
    for harm, call in (("altered", sandbox.resume), ("truncated", Sandbox.create)):
        HARMS[harm](image := largest((home.path / "artifacts").iterdir()))
        os.utime(image)
        with refused("image_damaged"):
            call()
        call()
        sandbox.resume()
        assert add(sandbox, 0) == (0, who)
        sandbox.pause(tier="disk")
    flip(largest((home.path / "booted").glob("*/*")))
    assert Sandbox.create().exec("echo booted again").stdout == "booted again\n"


def test_a_cleared_cache_strands_nothing(new_home, tmp_path):
    home = new_home()
    sandbox = Sandbox.create()
    _, who = start_counter(sandbox)
    sandbox.pause(tier="disk")
    home.stop_daemon()
    os.environ["TORPOR_CACHE"] = str(tmp_path)
    sandbox.resume()
    assert add(sandbox, 1) == (1, who)
    assert not list(tmp_path.glob("artifacts/*"))


@pytest.mark.slow
def test_a_full_host_disk_costs_nothing(new_home):
    # So small a disk would otherwise be archived from at once, and its free space would keep changing.
    # Background saves would add folders of their own, on a machine that is slow enough.
    with on_a_small_disk(new_home(like=None, TORPOR_DISK_TIER_MIN_FREE="0", TORPOR_AUTOSAVE="off")) as folder:
        sandbox, other = Sandbox.create(), Sandbox.create()
        _, who = start_counter(sandbox)
        good = sandbox.checkpoint()
        add(sandbox, 3)
        fill(folder, leave=6 << 20)
        for call in (sandbox.pause, sandbox.checkpoint, sandbox.fork, lambda: sandbox.pause(tier="disk")):
            with refused("host_disk_full") as caught:
                call()
            assert caught.value.retryable
            assert (sandbox.info().state, add(sandbox, 0)) == ("running", (3, who))
        assert os.listdir(folder / "checkpoints") == [good.id]

        sandbox.pause(tier="disk", wait=False)
        assert "full" in until(lambda: sandbox.info().reason)
        assert (sandbox.info().tier, sandbox.info().saved) == ("memory", False)
        fill(folder, leave=0)
        assert other.terminate().state == "terminated"
        (folder / "filler").unlink()
        sandbox.pause(tier="disk")
        sandbox.resume()
        assert add(sandbox, 0) == (3, who)
        sandbox.rollback(good)
        assert add(sandbox, 0) == (0, who)

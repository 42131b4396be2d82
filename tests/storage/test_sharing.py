"""Real checkpoints share their bytes, in every tier, and are counted by what they hold."""

import json
import os

import pytest
from support.counter import add, start_counter
from support.damage import disk_used, flip, largest
from support.waiting import refused, until

from torpor import Sandbox

MIB = 1 << 20


@pytest.fixture
def home(new_home):
    return new_home(TORPOR_AUTOSAVE="off")


def worked_in():
    sandbox = Sandbox.create()
    sandbox.exec("head -c 96M /dev/urandom > large", check=True)
    return sandbox, start_counter(sandbox)[1]


def steps(sandbox, count, **options):
    """Checkpoints, each with the counter one higher and the digest of its file."""
    made = []
    for number in range(count):
        add(sandbox, 1)
        sandbox.exec(f"dd if=/dev/urandom of=large bs=64K count=1 seek={number} conv=notrunc", check=True)
        made.append((sandbox.checkpoint(**options), digest(sandbox)))
    return made


def digest(sandbox):
    return sandbox.exec("md5sum large", check=True).stdout


def folder(home, checkpoint):
    return home.path / "checkpoints" / checkpoint.id


def test_later_checkpoints_add_little_and_each_survives_the_others(home):
    sandbox, who = worked_in()
    made = steps(sandbox, 4)
    first, *later = (checkpoint.added_bytes for checkpoint, _ in made)
    assert first > 96 * MIB and max(later) < first / 20
    held = disk_used(home, "checkpoints")
    assert held < 1.15 * first and sandbox.usage().stored_bytes == pytest.approx(held, rel=0.01)
    assert [row["added_bytes"] for row in home.json("history", sandbox.id)] == [first, *later]
    for number in (0, 3, 1):
        made[number][0].delete()
    assert sandbox.usage().stored_bytes == pytest.approx(disk_used(home, "checkpoints"), rel=0.01)
    sandbox.rollback(made[2][0])
    assert (add(sandbox, 0), digest(sandbox)) == ((3, who), made[2][1])
    sandbox.terminate()
    until(lambda: not os.listdir(home.path / "checkpoints"))
    assert sandbox.usage().stored_bytes == 0


def test_the_quota_counts_shared_bytes_once(home):
    sandbox, _ = worked_in()
    home.cli("quota", "set", "--stored", "150MiB")
    steps(sandbox, 3)
    sandbox.exec("head -c 64M /dev/urandom > more", check=True)
    with refused("quota_exceeded"):
        sandbox.checkpoint()


def test_a_guest_that_has_not_run_saves_nothing_and_only_a_resting_one_keeps_a_copy(home):
    sandbox, who = worked_in()
    pages = home.path / "checkpoints" / sandbox.pause().checkpoint_id / "pages.img"
    before = disk_used(home, "checkpoints")
    assert sandbox.checkpoint().added_bytes == 0
    (fork,) = sandbox.fork()
    assert disk_used(home, "checkpoints") - before < MIB / 16 and add(fork, 1) == (1, who) and pages.exists()
    sandbox.resume()
    until(lambda: not pages.exists())


@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 4096)])
def test_a_ready_copy_that_a_power_cut_has_spoilt_is_made_anew(home, harm):
    sandbox, who = worked_in()
    before = digest(sandbox)
    for name in ("pages.img", "checkpoint.img"):
        harm(home.path / "checkpoints" / sandbox.pause("disk").checkpoint_id / name)
        assert home.json("verify")["ok"]
        sandbox.resume()
        assert (add(sandbox, 0), digest(sandbox)) == ((0, who), before)


def test_a_damaged_chunk_names_all_that_it_affects_and_no_later_save_uses_it(home):
    sandbox, who = worked_in()
    affected = [checkpoint for checkpoint, _ in steps(sandbox, 2)]
    packs = folder(home, affected[0]).glob("*.pack")
    flip(pack := largest(path for path in packs if path.stat().st_nlink > 1))
    ((sound, content),) = steps(sandbox, 1)
    (damage,) = json.loads(home.cli("verify", "--json", check=False).stdout)["damage"]
    assert damage["object"].endswith(pack.name) and damage["checkpoints"] == sorted(
        each.id for each in affected
    )
    with refused("checkpoint_damaged"):
        sandbox.rollback(affected[1])
    sandbox.rollback(sound)
    assert (add(sandbox, 0), digest(sandbox)) == ((3, who), content)


@pytest.mark.parametrize("encrypt", [pytest.param("false", marks=pytest.mark.long), "true"])
def test_the_archive_takes_only_what_it_lacks_and_gives_back_what_is_shared_again(new_home, encrypt):
    home = new_home(TORPOR_AUTOSAVE="off", TORPOR_ARCHIVE_ENCRYPT=encrypt)
    sandbox, who = worked_in()
    ((kept, _),) = steps(sandbox, 1)
    for count in (2, 3):
        add(sandbox, 1)
        sandbox.pause("archive")
        sandbox.resume()
        assert add(sandbox, 0) == (count, who)
    first, second = (each.data["new_bytes"] for each in sandbox.events() if "new_bytes" in each.data)
    assert second < first / 20
    until(lambda: disk_used(home, "checkpoints") < 1.15 * kept.added_bytes)
    assert sandbox.checkpoint().added_bytes < kept.added_bytes / 20 and home.json("verify")["ok"]
    kept.delete()
    sandbox.checkpoints()[-1].delete()
    add(sandbox, 1)
    sandbox.pause("archive")
    until(lambda: not os.listdir(home.path / "checkpoints"))
    sandbox.resume()  # into packs with new names
    assert sandbox.checkpoint().added_bytes < kept.added_bytes / 20
    assert sandbox.usage().stored_bytes < 1.15 * kept.added_bytes


@pytest.mark.long
def test_a_restored_backup_is_no_larger_than_its_home(home, new_home, tmp_path):
    sandbox, who = worked_in()
    made = steps(sandbox, 4)
    home.cli("backup", tmp_path / "backup")
    size, restored = disk_used(home, "checkpoints"), new_home(TORPOR_AUTOSAVE="off")
    restored.cli("restore", tmp_path / "backup")
    assert disk_used(restored, "checkpoints") < 1.05 * size
    (sandbox := Sandbox.get(sandbox.id)).rollback(made[1][0].id)
    assert (add(sandbox, 0), digest(sandbox)) == ((2, who), made[1][1])


@pytest.mark.parametrize("point", ["chunks-written", "copy-begun"])
def test_a_crash_in_the_store_loses_nothing(home, point):
    sandbox, who = worked_in()
    ((checkpoint, content),) = steps(sandbox, 1)
    add(sandbox, 5)
    home.crash_at(point)
    sandbox.rollback(checkpoint)
    assert home.has_crashed() and (add(sandbox, 0), digest(sandbox)) == ((1, who), content)
    sandbox.rollback(sandbox.checkpoints()[-1])
    assert add(sandbox, 0) == (6, who) and home.json("verify")["ok"]

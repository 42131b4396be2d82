"""Changing the variables and sizes of a sandbox that has been worked in."""

import os

import pytest
from support.commands import out
from support.waiting import refused

from torpor import InvalidError, Sandbox, Volume

DISK = "df -m --output=size / | tail -1"


def test_variables_reach_new_commands_and_cells_in_any_state(home):
    sandbox = Sandbox.create(env={"OLD": "1"})
    sandbox.run_code("import os")
    info = sandbox.update(env={"NEW": "2"}, labels={"a": "b"})
    assert (sorted(info.applied), info.pending, info.env) == (["env", "labels"], [], {"NEW": "2"})
    assert out(sandbox, "echo $OLD-$NEW") == "-2"
    assert sandbox.run_code("print(os.getenv('OLD'), os.getenv('NEW'))").stdout == "None 2\n"
    sandbox.sleep(tier="disk")
    assert sandbox.update(env={"NEW": "3"}).state == "sleeping"
    assert out(sandbox, "echo $NEW") == "3"


def test_more_cpus_and_disk_wait_for_a_start_which_keeps_the_id_and_urls(home):
    sandbox = Sandbox.create(disk_mb=32)
    url = sandbox.listener(8000).url
    out(sandbox, "head -c 20M /dev/urandom > work")
    with refused("disk_full"):
        sandbox.update(disk_mb=16)
    point = sandbox.checkpoint()
    info = sandbox.update(cpus=2, disk_mb=10240)
    assert (info.applied, info.pending, info.cpus, info.disk_mb) == ([], ["cpus", "disk_mb"], 2, 10240)
    assert out(sandbox, DISK) == "32"
    sandbox.stop()
    assert sandbox.start().pending == []
    cores = str(min(2, len(os.sched_getaffinity(0))))
    assert out(sandbox, f"nproc; {DISK}; wc -c < work").split() == [cores, "10240", str(20 << 20)]
    assert [each.url for each in sandbox.listeners()] == [url]
    assert sandbox.rollback(point.id).pending == ["cpus", "disk_mb"]


def test_bad_values_are_refused(sandbox):
    for name, values in {
        "cpus": (0, None, "many"),
        "disk_mb": (1, None),
        "env": (None, {"A=": "1"}, ["A"]),
        "secrets": (None, "one", ["no name"]),
        "volumes": (None, ["data"], {"data": "data"}),
        "mounts": (None, "/work", {"/work": 1}),
        "recover": (None, "perhaps"),
    }.items():
        for value in values:
            with pytest.raises(InvalidError):
                sandbox.update(**{name: value})


def test_the_command_line_adds_to_what_a_sandbox_has(home):
    sandbox, volume = Sandbox.create(env={"KEPT": "1", "GONE": "2"}), Volume.create("updated-by-command")
    sandbox.pause()
    info = home.json("update", sandbox.id, "-e", "NEW=3", "--remove-env", "GONE", "-v", f"/d={volume.name}")
    assert (info["env"], info["applied"], info["pending"]) == (
        {"KEPT": "1", "NEW": "3"},
        ["env"],
        ["volumes"],
    )
    said = home.cli("update", sandbox.id, "--unmount", "/d/", "--disk", "20G", "--recover").stdout
    assert said == f"{sandbox.id} is updated; at its next start it gets the new disk_mb\n"
    assert sandbox.info().recover
    volume.delete()

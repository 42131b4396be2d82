"""Lost, damaged or outdated records: the daemon refuses them, and `torpor repair` rebuilds them."""

import asyncio
import os
import shutil
import sqlite3
import threading
from contextlib import closing

import httpx
import pytest
from support.homes import Home
from support.images import busybox_recipe
from support.storing import counting
from support.waiting import refused, until

from torpor import Image, Sandbox, Secret, Volume, config, durable
from torpor.checkpoints import manifest
from torpor.core.clock import Clock
from torpor.core.host import Host
from torpor.features.repair import describing
from torpor.features.repair.repairing import repair
from torpor.records import mirror, sqlite_files, stamp
from torpor.records.database import READERS, HomeRecords
from torpor.wire import AS_AGENT


def contents(home):
    """All that the home holds, but for the daemon's log and the guests' pipes."""
    return {
        path: (path.stat().st_ino, path.stat().st_size, path.stat().st_mtime_ns)
        for path in home.path.rglob("*")
        if path.is_file() and path.name != "daemon.log" and "instances" not in path.parts
    }, home.keepers()


def assert_refused(home, code, start=lambda home: Host(home.path, config.cache(), [], Clock())):
    """By default this spares the seconds that a daemon takes to get as far as its `Host`."""
    before = contents(home)
    with refused(code) as caught:
        start(home)
    assert "torpor repair" in str(caught.value)
    assert contents(home) == before


def remove(home, *patterns):
    for pattern in patterns:
        for path in home.path.glob(pattern):
            path.unlink()


def as_without_a_mirror(home):
    remove(home, f"{mirror.NAME}*", stamp.NAME)


def dump(path):
    with sqlite_files.peek(path) as connection:
        return sorted(sqlite_files.driver(connection).iterdump())


def overwrite_a_page_of(table, path):
    with closing(sqlite3.connect(path)) as records:
        (page,) = records.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


def test_wrong_records_are_refused_and_the_right_ones_then_work(new_home, tmp_path):
    HomeRecords(tmp_path).close()  # another home's
    home = new_home()
    records = home.path / sqlite_files.NAME
    (running, runs_on), (paused, goes_on) = counting(), counting()
    paused.pause(tier="disk")
    home.stop_daemon()
    shutil.copy(records, tmp_path / "older")
    paused.update(labels={"one": "commit"})
    home.stop_daemon()
    records.rename(right := tmp_path / "right")
    (home.path / "operator.key").rename(tmp_path / "key")
    assert_refused(home, "records_missing", Home.start_daemon)
    (tmp_path / "key").rename(home.path / "operator.key")

    shutil.copy(right, tmp_path / "damaged")
    overwrite_a_page_of("checkpoints", tmp_path / "damaged")
    for data, code in (
        (b"", "records_missing"),
        (os.urandom(8192), "records_damaged"),
        ((tmp_path / "damaged").read_bytes(), "records_damaged"),
        ((tmp_path / "older").read_bytes(), "records_outdated"),
        ((tmp_path / sqlite_files.NAME).read_bytes(), "records_outdated"),
    ):
        records.write_bytes(data)
        assert_refused(home, code)

    right.replace(records)
    paused.update(labels={"in": "the log"})
    home.kill_daemon()
    (log := sqlite_files.companions(records)[0]).rename(tmp_path / "log")
    assert_refused(home, "records_outdated")
    (tmp_path / "log").rename(log)
    assert paused.resume().labels == {"in": "the log"}
    goes_on(paused)
    runs_on(running)


def test_a_power_cut_that_takes_the_unflushed_files_causes_no_refusal(new_home):
    home = new_home()
    sandbox, is_alive_in = counting()
    home.stop_daemon()
    early = {name: (home.path / name).read_bytes() for name in (stamp.NAME, mirror.NAME)}
    kept = sandbox.pause(tier="disk").checkpoint_id
    for left in (
        {stamp.NAME: bytes(128), mirror.NAME: early[mirror.NAME]},
        early | {mirror.NAME: b"torn"},
    ):
        home.wipe_processes()
        remove(home, f"{mirror.NAME}-*")
        for name, data in left.items():
            (home.path / name).write_bytes(data)
        shutil.copytree(home.path / "checkpoints" / kept, home.path / "checkpoints" / "cpleftover")
        assert sandbox.info().state == "paused"
        assert not (home.path / "checkpoints" / "cpleftover").exists()
    sandbox.resume()
    is_alive_in(sandbox)
    home.stop_daemon()
    assert dump(home.path / mirror.NAME) == dump(home.path / sqlite_files.NAME)
    assert not (home.path / "set-aside").exists()


def test_a_home_moves_only_with_its_sandboxes_on_disk(new_home):
    home = new_home()
    sandbox, is_alive_in = counting(name="kept")
    home.stop_daemon()
    moved = new_home("moved", like=None)
    home.path.rename(moved.path)
    try:
        with refused("home_moved") as caught:
            moved.start_daemon()
        assert str(home.path) in str(caught.value)
    finally:
        moved.path.rename(home.path)
    home.cli("pause", sandbox.id, "--tier", "disk", env=os.environ | home.env)
    home.stop_daemon()
    home.path.rename(moved.path)
    (sandbox := Sandbox.get("kept")).resume()
    is_alive_in(sandbox)


def test_repair_brings_everything_back(new_home, tmp_path):
    home = new_home()
    Secret.set("token", "hunter2hunter2", hosts=["example.com"])
    Volume.create("data")
    busybox_recipe(tmp_path).build("tiny")
    home.stop_daemon()
    shutil.copy(home.path / sqlite_files.NAME, tmp_path / "older")
    made = [counting(image="tiny", name=name, labels={"is": name}, egress=[]) for name in ("disk", "archive")]
    made.append(counting(name="running", volumes={"/data": "data"}, secrets=["token"], memory_mb=512))
    for sandbox, _ in made[:2]:
        sandbox.checkpoint("keep")
        sandbox.pause(tier=sandbox.info().name)
    Sandbox.create(name="ended").terminate()

    def state():
        found = [(vars(each.info()), each.checkpoints()) for each in Sandbox.list()]
        moving = {"awake_because": None, "files_saved_at": None}
        return [(info | moving, [(c.id, c.name) for c in points]) for info, points in found], Image.list()

    before = state()
    home.kill_daemon()
    remove(home, "records.*")
    home.crash_at("repair-set-aside")
    assert home.cli("repair", check=False).returncode == -9
    assert_refused(home, "records_missing")
    assert "3 sandboxes and 2 named checkpoints" in home.cli("repair").stdout
    assert state() == before

    home.stop_daemon()
    shutil.copy(tmp_path / "older", home.path / sqlite_files.NAME)
    done = vars(repair(home.path, config.cache()))
    assert (done["problem"], done["lost"]) == ("records_outdated", [])
    assert not repair(home.path, config.cache()).changed
    assert durable.digest(tmp_path / "older") == durable.digest(
        home.path / done["set_aside"] / sqlite_files.NAME
    )
    assert state() == before
    for sandbox, is_alive_in in made:
        sandbox.resume()
        is_alive_in(sandbox)


def test_repair_without_a_mirror_uses_what_is_stored(new_home, tmp_path):
    home = new_home(TORPOR_ARCHIVE_URL=f"file://{tmp_path / 'archive'}")
    Volume.create("data", size_mb=8)
    unmounted = Volume.create("unmounted", size_mb=8)
    image = busybox_recipe(tmp_path).build("tiny")
    _, runs_on = counting(volumes={"/data": "data"}, memory_mb=512)
    (local, goes_on), (archived, wakes) = (
        counting(cpus=2, disk_mb=128),
        counting(image="tiny", name="old", labels={"a": "b"}),
    )
    folder = local.pause(tier="disk").checkpoint_id
    archived.pause(tier="archive")
    home.stop_daemon()
    as_without_a_mirror(home)
    remove(home, "records.*")
    (home.path / "checkpoints" / "cpbroken").mkdir()
    (home.path / "checkpoints" / "cpbroken" / "manifest.json").write_text("{")
    assert_refused(home, "records_missing")

    done = home.json("repair")
    assert [line for line in done["lost"] if "cpbroken" in line and "cannot be read" in line]
    assert (home.path / done["set_aside"] / "checkpoints" / "cpbroken").exists()
    assert (archived.resume().name, archived.info().labels) == ("old", {"a": "b"})
    wakes(archived)
    local = Sandbox.get(f"recovered-{folder}")
    assert local.resume().egress == []
    goes_on(local)
    (running,) = set(Sandbox.list(state="running")) - {local, archived}
    assert (running.info().memory_mb, running.info().volumes) == (512, {"/mnt/data": "data"})
    runs_on(running)
    running.exec("touch /mnt/data/file", user="root", check=True)
    assert "No space" in running.exec("head -c 9M /dev/zero > /mnt/data/file", user="root").stderr
    assert {each.id == unmounted.id: each.size_mb for each in Volume.list()} == {False: 8, True: 10240}
    assert len([line for line in done["lost"] if "its size was not stored" in line]) == 1

    agent = httpx.Client(
        transport=httpx.HTTPTransport(uds=str(home.path / "daemon.sock")), headers={AS_AGENT: "x"}
    )
    with agent:
        for path, body in (
            (f"/{local.id}/exec", {"command": "true"}),
            (f"/{running.id}/exec", {"command": "true"}),
            ("", {"image": f"recovered-{image.digest[:16]}"}),
            ("", {"volumes": {"/data": f"recovered-{unmounted.id[:16]}:ro"}}),
        ):
            refusal = agent.post(f"http://torpor/v1/sandboxes{path}", json=body, timeout=60)
            assert refusal.status_code == 403 and "another project's" in refusal.text

    archived.terminate()  # the archive may be shared, so what a repair found there may be another home's
    home.cli("gc")
    assert len(list(tmp_path.glob("archive/projects/default/manifests/*"))) == 1
    assert Sandbox.create(image=f"recovered-{image.digest[:16]}").exec(["echo", "up"]).stdout == "up\n"


@pytest.mark.parametrize("memory", [True, False])
def test_a_recovered_sandbox_has_room_for_what_it_holds(tmp_path, memory):
    large = manifest.Manifest(
        runtime="gvisor",
        memory=memory,
        artifacts=dict.fromkeys(("program", "image", "interpreter", "agent"), "0" * 64),
        machine="x86_64",
        cpu_features=[],
        files={"state": manifest.File(size=30_000 << 20, digest="")},
    )
    (tmp_path / manifest.NAME).write_text(large.model_dump_json())
    spec = describing.checkpoint_folder(tmp_path, {}).spec
    assert (spec.memory_mb, spec.disk_mb) == (60_000 if memory else 1024, 60_000)


def test_open_records_go_on_when_their_file_is_moved(tmp_path):
    together = threading.Barrier(READERS, timeout=10)

    def read(connection):
        together.wait()
        return stamp.latest(connection)

    async def read_at_once():
        return await asyncio.gather(*(records.read(read) for _ in range(READERS)))

    with closing(HomeRecords(tmp_path)) as records:
        (tmp_path / sqlite_files.NAME).rename(tmp_path / "aside")
        assert asyncio.run(read_at_once()) == [stamp.read(tmp_path)] * READERS


def test_a_home_from_before_the_stamp_is_protected_too(new_home, tmp_path):
    home = new_home()
    records = home.path / sqlite_files.NAME
    first, first_goes_on = counting(name="first")
    kept = first.pause(tier="disk").checkpoint_id
    home.stop_daemon()
    shutil.copy(records, tmp_path / "older")
    second, second_goes_on = counting()
    later = second.pause(tier="disk").checkpoint_id
    home.kill_daemon()

    as_without_a_mirror(
        home
    )  # after a crash, an unknown checkpoint may be a leftover: no refusal, no deletion
    shutil.copytree(home.path / "checkpoints" / kept, home.path / "checkpoints" / "cpleftover")
    assert Sandbox.list() == [first, second]
    assert "cpleftover" in os.listdir(home.path / "set-aside" / "checkpoints")
    home.stop_daemon()

    as_without_a_mirror(home)
    shutil.copy(tmp_path / "older", records)
    assert_refused(home, "records_outdated")
    overwrite_a_page_of("events", records)
    done = vars(repair(home.path, config.cache()))
    assert "some rows of the table events: they cannot be read" in done["lost"]
    for name, goes_on in (
        ("first", first_goes_on),
        (f"recovered-{later}", second_goes_on),
        ("recovered-cpleftover", first_goes_on),
    ):
        Sandbox.get(name).resume()
        goes_on(Sandbox.get(name))


@pytest.mark.slow
def test_guests_end_with_a_deleted_home_and_not_with_its_records(new_home):
    deleted = new_home("deleted")
    Sandbox.create()
    home = new_home()
    instance_id = Sandbox.create().info().instance_id
    shutil.rmtree(deleted.path)
    remove(home, "records.*", "daemon.lock")
    until(lambda: not home.pid and not deleted.keepers(), 30)
    assert list(home.keepers()) == [instance_id]

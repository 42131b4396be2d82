"""Sandboxes sink to the archive and wake from it."""

import shutil

import pytest
from support.damage import own_pack
from support.storing import counting, counting_in_busybox, files_in, flip
from support.waiting import refused, until

import torpor
from torpor import Sandbox, TorporError


def local(home):
    return {path.name for path in (home.path / "checkpoints").iterdir()}


def test_a_sandbox_wakes_from_the_archive_and_gc_frees_it_once_it_is_gone(new_home):
    home = new_home()
    sandbox, is_alive_in = counting()
    assert sandbox.sleep("archive").tier == "archive"
    assert not local(home) and not home.keepers()
    assert [each.tier for each in sandbox.checkpoints()] == ["archive"]
    home.stop_daemon()
    (fork,) = sandbox.fork()
    is_alive_in(fork)
    is_alive_in(sandbox)

    fork.stop()
    sandbox.pause("archive")
    first, second = [e.data["new_bytes"] for e in sandbox.events() if e.kind == "sank"]
    assert second < first / 4
    assert home.json("verify")["ok"]
    home.json("gc")
    sandbox.resume()
    is_alive_in(sandbox)

    sandbox.terminate()
    fork.terminate()
    stray = home.path / "artifacts" / ("0" * 64)
    stray.write_bytes(b"an image that nothing uses")
    before = files_in(home.path / "archive")
    planned = home.json("gc", "--dry-run")
    assert planned["freed_bytes"] > first / 2 and planned["removed_artifacts"] >= 1
    assert files_in(home.path / "archive") == before and stray.exists()
    assert home.json("gc")["kept_bytes"] == 0
    assert not files_in(home.path / "archive" / "projects") and not stray.exists()
    assert Sandbox.create().exec("echo fine").stdout == "fine\n"


def test_age_sinks_sandboxes_and_named_checkpoints_and_deletes_nothing(new_home):
    home = new_home(TORPOR_MEMORY_TIER_TIME="0.2", TORPOR_DISK_TIER_TIME="1s")
    sandbox, is_alive_in = counting_in_busybox(home)
    sandbox.exec("echo kept > note")
    named = sandbox.checkpoint("old")
    sandbox.pause()
    until(lambda: sandbox.info().tier == "archive" and not local(home), 120)
    assert [e.data["tier"] for e in sandbox.events() if e.kind == "sank"] == ["disk", "archive"]
    sandbox.resume()
    is_alive_in(sandbox)
    sandbox.stop()
    until(lambda: sandbox.info().tier == "archive" and not local(home), 120)
    sandbox.start()
    assert sandbox.exec("cat note").stdout == "kept\n"
    sandbox.terminate()
    home.json("gc")
    is_alive_in(Sandbox.create(checkpoint=named.id))


@pytest.mark.parametrize("setting", [{"TORPOR_DISK_TIER_SIZE": "1M"}, {"TORPOR_DISK_TIER_MIN_FREE": "9999T"}])
def test_disk_pressure_sinks_what_is_not_old(new_home, setting):
    home = new_home(**setting)
    sandbox, is_alive_in = counting_in_busybox(home)
    sandbox.sleep("disk")
    until(lambda: sandbox.info().tier == "archive", 120)
    assert [e.data["why"] for e in sandbox.events() if e.kind == "sank"] == ["disk pressure"]
    is_alive_in(sandbox)


def test_retention_deletes_only_what_has_rested_or_been_named_for_too_long(new_home):
    home = new_home(TORPOR_RESTING_RETENTION="2s", TORPOR_CHECKPOINT_RETENTION="2s")
    running, resting = Sandbox.create(), Sandbox.create()
    running.checkpoint("old")
    resting.pause()
    until(lambda: resting.info().state == "terminated" and not home.json("history"))
    assert "TORPOR_RESTING_RETENTION" in resting.info().reason
    assert running.info().state == "running"


@pytest.mark.slow
def test_a_crash_between_any_two_steps_loses_nothing(new_home):
    home = new_home()
    sandbox, is_alive_in = counting_in_busybox(home)
    archiver = ["archive-begun", "archive-saved", "archive-recorded", "archive-folder-dropped"]
    waking = ["fetch-arrived", "fetch-recorded", "fetch-published", "gc-forgotten"]
    for down, up in zip(archiver, waking, strict=True):
        home.crash_at(down)
        assert sandbox.sleep("archive").tier == "archive"
        assert home.has_crashed()
        until(lambda: [each.tier for each in sandbox.checkpoints()] == ["archive"] and not local(home))
        home.crash_at(up)
        is_alive_in(sandbox)
        home.json("gc")
        assert home.has_crashed()
    home.crash_at("gc-collected")
    home.json("gc")
    assert home.has_crashed() and home.json("verify")["ok"]


def test_damage_is_named_with_whom_it_affects_and_never_runs(new_home):
    home = new_home()
    archived, is_alive_in = counting_in_busybox(home)
    on_disk = Sandbox.create()
    archived.pause("archive")
    on_disk.pause("disk")
    chunk_store = home.path / "archive" / "projects" / "default"
    newest_pack = max((chunk_store / "packs").iterdir(), key=lambda path: path.stat().st_mtime)
    (manifest,) = (chunk_store / "manifests").iterdir()
    folder = home.path / "checkpoints" / on_disk.info().checkpoint_id
    pack = own_pack(folder)
    cases = [(manifest, manifest, archived), (newest_pack, newest_pack, archived), (pack, pack, on_disk)]
    for path, named, victim in cases:
        flip(path)
        done = home.cli("verify", check=False)
        assert done.returncode == 1 and f"{named}: " in done.stdout
        assert f"sandboxes affected: {victim.id}\n" in done.stdout
        with pytest.raises(TorporError, match="damaged"):
            victim.resume()
        assert victim.info().state == "paused"
        flip(path)
    archived.resume()
    is_alive_in(archived)

    agent = next((home.path / "artifacts").glob("*/guest/agent.py"))
    flip(agent)
    assert str(agent.parents[1]) in home.cli("verify", check=False).stdout


def test_an_old_agent_comes_back_from_the_archive(new_home, tmp_path):
    home = new_home()
    sandbox, is_alive_in = counting_in_busybox(home)
    sandbox.sleep("archive")
    home.stop_daemon()
    agent = next((home.path / "artifacts").glob("*/guest/agent.py")).parents[1]
    shutil.rmtree(agent)
    # A Torpor whose agent differs cannot make the old one again.
    shutil.copytree(torpor.__path__[0], tmp_path / "torpor")
    with (tmp_path / "torpor/guest/agent.py").open("a") as source:
        source.write("# a later version\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        is_alive_in(sandbox)
    assert agent.exists() and len(list((home.path / "artifacts").glob("*/guest/agent.py"))) >= 2


def test_an_encrypted_bucket_that_goes_down_costs_no_local_copy(new_home, proxy, bucket_url):
    home = new_home(TORPOR_ARCHIVE_URL=bucket_url, TORPOR_ARCHIVE_ENCRYPT="true", TORPOR_ARCHIVE_PATIENCE="1")
    sandbox, is_alive_in = counting()
    proxy.behave = lambda method, path: "503"
    with refused("archive_unavailable"):
        sandbox.sleep("archive")
    assert sandbox.info().tier == "disk" and "archive_failed" in [e.kind for e in sandbox.events()]
    home.stop_daemon()
    is_alive_in(sandbox)

    proxy.behave = lambda method, path: "slow" if method == "PUT" else None
    sandbox.sleep("archive", wait=False)
    until(lambda: any(t["done_bytes"] for t in home.json("archive")["transfers"]), every=0)
    until(lambda: sandbox.info().tier == "archive" and not local(home), 120)
    proxy.behave = lambda method, path: "drop"
    with refused("archive_unavailable"):
        sandbox.resume()
    proxy.behave = lambda method, path: None
    is_alive_in(sandbox)


def test_wrong_settings_stop_the_daemon_by_name(new_home, bucket_url):
    for setting, env in [
        ("AWS_SECRET_ACCESS_KEY", {"TORPOR_ARCHIVE_URL": bucket_url, "AWS_SECRET_ACCESS_KEY": "wrong"}),
        ("TORPOR_ARCHIVE_URL", {"TORPOR_ARCHIVE_URL": "ftp://somewhere"}),
        ("TORPOR_ARCHIVE_URL", {"TORPOR_ARCHIVE_URL": "file:///dev/null/archive"}),
    ]:
        home = new_home(like=None, **env)
        done = home.cli("ls", check=False)
        assert done.returncode == 1 and setting in done.stderr
        assert home.pid is None

"""Changing the volumes and mounts of a sandbox that has been worked in."""

from support.commands import out
from support.counter import add, start_counter
from support.waiting import refused, until

from torpor import Sandbox, Volume


def test_folders_are_added_at_once_and_the_processes_go_on(sandbox, volume, tmp_path, threads):
    _, who = start_counter(sandbox)
    point = sandbox.checkpoint()
    waiting = threads.submit(
        out, sandbox, "touch begun; until [ -e /work/go ]; do sleep 0.1; done; echo went"
    )
    until(lambda: sandbox.files.exists("begun"))
    for _ in range(2):
        info = sandbox.update(
            volumes={"/data": volume}, mounts={"/work": tmp_path}, idempotency_key=volume.id
        )
        assert (info.applied, info.pending, info.state) == (["volumes", "mounts"], [], "running")
    (tmp_path / "go").touch()
    assert waiting.result(60) == "went" and add(sandbox, 2) == (2, who)
    out(sandbox, "echo kept > /data/f")
    assert Volume.get(volume.name).writer == sandbox.id
    assert [event.kind for event in sandbox.events()].count("updated") == 1
    sandbox.rollback(point.id)
    assert out(sandbox, "cat /data/f") == "kept"


def test_a_volume_is_taken_away_only_when_the_processes_have_ended(writer, volume):
    other, spare = Sandbox.create(), Volume.create(f"{volume.name}-spare")
    info = writer.update(volumes={"/spare": spare, "/data": f"{volume.name}:ro"}, env={"A": "1"})
    assert (info.applied, info.pending) == (["env"], ["volumes"])
    assert info.volumes == {"/spare": spare.name, "/data": f"{volume.name}:ro"}
    out(writer, "echo still > /data/f")
    for use in (f"{volume.name}:ro", spare):
        with refused("volume_in_use"):
            other.update(volumes={"/data": use})
    (fork,) = writer.fork()
    assert (fork.info().volumes, fork.info().pending) == ({"/data": f"{volume.name}:ro"}, [])
    writer.stop()
    other.sleep()
    assert other.update(volumes={"/data": f"{volume.name}:ro"}).applied == ["volumes"]
    assert out(other, "cat /data/f") == "still"
    assert writer.start().pending == []
    assert "Read-only" in writer.exec("touch /spare/f && touch /data/g").stderr
    writer.update(volumes={}, recover=True)
    assert writer.info().pending == ["volumes", "recover"]
    assert writer.update(volumes=info.volumes, recover=False).pending == []
    writer.update(volumes={})
    writer.terminate()
    spare.delete()


def test_a_paused_sandbox_stays_paused_and_a_failed_one_gets_what_was_pending(home, sandbox, volume):
    sandbox.pause()
    info = sandbox.update(volumes={"/data": volume})
    assert (info.state, info.pending) == ("paused", ["volumes"])
    sandbox.resume()
    home.kill_guest(sandbox)
    until(lambda: sandbox.info().state == "failed")
    sandbox.start()
    out(sandbox, "touch /data/f")


def test_a_refused_update_changes_nothing(sandbox, volume, tmp_path):
    _, who = start_counter(sandbox)
    taken, before = Sandbox.create(name=f"{volume.name}-taken"), sandbox.info()
    for code, changes in (
        ("volume_not_found", {"volumes": {"/data": "missing"}}),
        ("invalid_volume", {"volumes": {"/etc/passwd": volume}}),
        ("invalid_volume", {"volumes": {"/etc/passwd/below": volume}}),
        ("invalid_mount", {"mounts": {"/etc/passwd": tmp_path}}),
        ("invalid_mount", {"volumes": {"/data": volume}, "mounts": {"/data/in": tmp_path}}),
        ("recover_with_writable_volume", {"volumes": {"/data": volume}, "recover": True}),
        ("name_taken", {"volumes": {"/data": volume}, "name": taken.name}),
    ):
        with refused(code):
            sandbox.update(env={"A": "1"}, **changes)
        info = sandbox.info()
        assert (info.state, info.env, info.volumes, info.mounts) == ("running", before.env, {}, {})
    assert add(sandbox, 1) == (1, who)
    volume.delete()


def test_a_crash_in_the_middle_loses_nothing_and_a_retry_finishes(new_home):
    home = new_home()
    sandbox, volume = Sandbox.create(), Volume.create("data")
    _, who = start_counter(sandbox)
    home.crash_at("guest-restored")
    assert sandbox.update(volumes={"/data": volume}).applied == ["volumes"]
    assert home.has_crashed() and add(sandbox, 1) == (1, who)
    out(sandbox, "touch /data/f")

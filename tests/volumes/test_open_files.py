"""Files that a process holds on a volume, across saves and restores."""

import pytest
from support import gvisor
from support.commands import out
from support.waiting import refused, until

from torpor import Sandbox


def hold(sandbox, first):
    """A shell that has run `first`, and then runs each line that `tell` gives it."""
    shell = sandbox.spawn(
        f'{first}; touch ~/done; while read -r line; do eval "$line"; touch ~/done; done', name="holder"
    )
    wait(sandbox)
    return shell


def wait(sandbox):
    until(lambda: sandbox.exec("rm ~/done").exit_code == 0)


def tell(sandbox, line):
    sandbox.process("holder").write(f"{line}\n")
    wait(sandbox)


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_open_files_go_on_where_they_were(writer, tier):
    hold(
        writer,
        "mkdir /data/in; cd /data/in; seq 3 > read; exec 3> 'a (deleted)' 4< read; echo 1 >&3; read n <&4",
    )
    writer.pause(tier=tier)
    writer.resume()
    tell(writer, "read n <&4; echo $n >&3; echo here > relative")
    assert out(writer, "cat /data/in/a* /data/in/relative").split() == ["1", "2", "here"]


def refuses_to_pause(sandbox, name):
    for tier in ("memory", "disk"):
        with refused("volume_file_deleted") as caught:
            sandbox.pause(tier=tier)
        assert repr(name) in str(caught.value) and sandbox.info().state == "running"
        assert f"process {sandbox.process('holder').pid} (" in str(caught.value)


@pytest.mark.parametrize("ending", ["rm f", "echo new > g; mv g f"], ids=["deleted", "replaced"])
def test_a_deleted_open_file_is_saved_or_fails_the_pause_and_nothing_is_lost(writer, ending):
    hold(writer, f"cd /data; echo secret > f; exec 3< f; {ending}")
    if gvisor.is_recent():
        for _ in range(2):
            writer.pause(tier="disk")
            writer.resume()
        with refused("volume_file_deleted"):
            writer.fork()
    else:
        refuses_to_pause(writer, "f")
    tell(writer, "sleep 0.1; cat <&3 > ~/read; exec 3<&-")
    writer.fork()
    writer.pause(tier="disk")
    writer.resume()
    assert out(writer, "cat read; find /data -type f -exec cat {} +").split() == [
        "secret",
        *["new"] * ("mv" in ending),
    ]


def test_a_checkpoint_with_deleted_files_restores_without_its_volume(writer):
    hold(writer, "mkdir /data/in; cd /data/in; echo secret > f; exec 3< f 4> empty; cd; rm -r /data/in")
    if not gvisor.is_recent():
        with refused("volume_file_deleted"):
            writer.checkpoint()
        return
    (copy,) = writer.fork(volumes={})
    copy.pause(tier="disk")
    copy.resume()
    tell(copy, "cat <&3 > ~/read")
    assert out(copy, "cat read") == "secret"
    writer.pause(tier="disk")
    writer.stop()  # which reads its files in a guest that has no volumes
    writer.start()
    assert out(writer, "ls -A /data") == ""


def test_every_kind_of_save_names_the_process_that_holds_a_deleted_file(home, writer):
    point = writer.checkpoint()
    script = "import ctypes; ctypes.CDLL('/data/mapped'); print(flush=True); input()"
    out(writer, "cp /usr/lib/*/libz.so.1 /data/mapped")
    holder = writer.spawn(["python3", "-c", script])
    next(holder.output())
    next(home.path.glob("volumes/*/mapped")).unlink()
    named = f'process {holder.pid} ("python3 -c import ctypes'
    for save in (writer.checkpoint, writer.fork, lambda: writer.rollback(point.id)):
        with refused("volume_file_deleted") as caught:
            save()
        assert named in str(caught.value)
    writer.pause(wait=False)
    assert named in until(lambda: writer.info().reason)


def test_a_file_that_was_deleted_from_outside_fails_the_pause(home, writer):
    hold(writer, "echo secret > /data/outside; exec 3< /data/outside")
    next(home.path.glob("volumes/*/outside")).unlink()
    refuses_to_pause(writer, "outside")
    tell(writer, "cat <&3 > ~/read")
    assert out(writer, "cat read") == "secret"


def test_a_deleted_name_of_a_file_that_has_another_fails_the_pause(writer):
    hold(writer, "cd /data; exec 3> draft; echo 1 >&3; ln draft final; rm draft")
    refuses_to_pause(writer, "draft")
    tell(writer, "echo 2 >&3")
    assert out(writer, "cat /data/final").split() == ["1", "2"]


def test_a_deleted_file_needs_its_room_on_the_volume_again(volume, writer):
    hold(writer, "head -c 3M /dev/urandom > /data/f; exec 3< /data/f; rm /data/f")
    if not gvisor.is_recent():
        return refuses_to_pause(writer, "f")
    writer.pause(tier="disk")
    volume.update(size_mb=1)
    with refused("volume_changed") as caught:
        writer.resume()
    assert "size_mb" in str(caught.value)
    volume.update(size_mb=8)
    writer.resume()
    tell(writer, "wc -c <&3 > ~/read")
    assert out(writer, "cat read; ls -A /data") == str(3 << 20)


def test_a_deleted_file_that_is_too_large_to_save_fails_the_pause(writer):
    hold(writer, "truncate -s 513M /data/large; exec 3< /data/large; rm /data/large")
    refuses_to_pause(writer, "large")


def test_a_file_that_was_deleted_and_closed_does_not_fail_a_readers_pause(writer):
    out(writer, "echo 1 | tee /data/closed /data/held")
    (fork,) = writer.fork()
    hold(fork, "cat /data/closed; exec 3< /data/held")
    out(writer, "rm /data/closed")
    fork.checkpoint()
    out(writer, "rm /data/held")
    with refused("volume_file_deleted"):
        fork.pause()
    assert out(fork, "ls /data") == ""


def test_a_fork_cannot_write_through_a_file_that_its_source_had_open(writer):
    hold(writer, "exec 3>> /data/log; echo before >&3")
    (fork,) = writer.fork()
    tell(fork, "echo fork >&3")
    tell(writer, "echo source >&3")
    assert "Read-only" in fork.exec("echo x >> /data/log").stderr
    fork.pause(tier="disk")
    fork.resume()
    assert out(fork, "cat /data/log").split() == ["before", "fork"]
    assert out(writer, "cat /data/log").split() == ["before", "source"]
    fork.promote()
    tell(writer, "echo promoted >&3")
    assert out(writer, "cat /data/log").split() == ["before", "source", "promoted"]


def test_a_rollback_does_not_bring_back_an_open_file_that_has_gone(writer):
    hold(writer, "mkdir /data/in; cd /data/in; exec 3> f")
    saved = writer.checkpoint()
    tell(writer, "cd; exec 3>&-; rm -r /data/in")
    writer.rollback(saved)
    tell(writer, "echo lost >&3; cd; exec 3>&-")
    assert out(writer, "ls -A /data") == ""
    assert writer.pause().saved


def test_a_reader_resumes_after_its_open_file_has_gone(writer):
    out(writer, "echo 1 > /data/f")
    (fork,) = writer.fork()
    hold(fork, "exec 3< /data/f")
    fork.pause(tier="disk")
    out(writer, "rm /data/f")
    fork.resume()
    assert out(fork, "ls -A /data") == out(writer, "ls -A /data") == ""


def test_a_link_in_place_of_an_open_file_is_reported_and_never_followed(writer, tmp_path):
    hold(writer, "mkdir /data/in; exec 3> /data/in/f")
    saved = writer.checkpoint()
    tell(writer, f"exec 3>&-; rm -r /data/in; ln -s {tmp_path} /data/in")
    with refused("volume_changed"):
        writer.rollback(saved)
    assert not any(tmp_path.iterdir()) and writer.info().state == "running"


def test_a_checkpoint_restores_without_its_volume(volume, writer):
    hold(writer, "cd /data; exec 3> f")
    saved = writer.checkpoint(volume.name)
    writer.pause(tier="disk")
    assert writer.stop().state == "stopped"
    writer.terminate()
    volume.delete()
    with refused("volume_not_found"):
        Sandbox.create(checkpoint=saved)
    copy = Sandbox.create(checkpoint=saved, volumes={})
    tell(copy, "echo x >&3")
    copy.pause(tier="disk")
    assert copy.resume().state == "running"

"""Folders and files of the host in a sandbox."""

import shutil
import sys

import pytest
from support.commands import out
from support.mounts import check_writable, make_project
from support.ordinary import UID, OrdinaryHome
from support.waiting import refused

from torpor import Sandbox


@pytest.fixture
def project(home, tmp_path):
    return make_project(tmp_path.resolve(), owner=4321)


def test_a_mount_is_read_only_and_follows_the_host(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    sandbox = Sandbox.create(mounts={"/work/": "./project"})
    assert sandbox.info().mounts == {"/work": f"{project}:ro"}
    for command in ("touch /work/new", "mount -o remount,rw /work; rm /work/note"):
        assert "Read-only" in sandbox.exec(command, user="root").stderr
    (project / "note").write_text("edited")
    assert sandbox.files.read_text("/work/note") == "edited"
    sandbox.stop()
    (project / "note").write_text("again")
    sandbox.start()
    assert out(sandbox, "cat /work/note") == "again"


def test_what_a_guest_writes_belongs_to_the_folders_owner(project):
    check_writable(Sandbox.create(mounts={"/work": f"{project}:RW"}), project)


@pytest.mark.slow
def test_so_it_does_when_an_ordinary_user_runs_the_daemon(shared_home):
    with OrdinaryHome(like=shared_home) as home:
        project = make_project(home.root, owner=UID)
        check_writable(Sandbox.create(mounts={"/work": f"{project}:rw"}), project)


def test_open_files_go_on_and_only_the_source_writes(project):
    sandbox = Sandbox.create(
        mounts={"/work": f"{project}:rw", "/etc/app.log": f"{project.parent}/outside:rw"}
    )
    script = "exec 3> /work/log 4> /work/gone 5>> /etc/app.log; echo; read w; "
    script += "for n in 3 4 5; do echo $w >&$n; done"
    holder = sandbox.spawn(script, name="holder")
    next(holder.output())
    sandbox.pause(tier="disk")
    (fork,) = sandbox.fork()
    (project / "gone").unlink()
    sandbox.resume()
    for each, word in ((fork, "fork"), (sandbox, "source")):
        each.process("holder").write(f"{word}\n")
        assert each.process("holder").wait(60).exit_code == 0
    assert (project / "log").read_text() == "source\n" and not (project / "gone").exists()
    assert (project.parent / "outside").read_text() == "not shared\nsource\n"


def test_a_single_file_shows_nothing_beside_it_and_may_be_replaced(project):
    sandbox = Sandbox.create(mounts={"/etc/app/note": project / "note"})
    assert (
        out(sandbox, "cat /etc/app/*; find /.torpor/volumes -type f -o -type l | wc -l") == "from the host\n1"
    )
    (project / "new").write_text("replaced")
    (project / "new").rename(project / "note")
    sandbox.pause(tier="disk")
    sandbox.resume()
    assert out(sandbox, "cat /etc/app/note") == "replaced"
    sandbox.pause(tier="disk")
    sandbox.stop()
    sandbox.start()
    assert out(sandbox, "cat /etc/app/note") == "replaced"


def test_a_folder_that_has_gone_or_become_a_link_loses_nothing(project):
    sandbox = Sandbox.create(mounts={"/work": f"{project}:rw"})
    out(sandbox, "cat /work/note > kept")
    shutil.rmtree(project)
    sandbox.pause(tier="disk")
    with refused("mount_unavailable"):
        sandbox.resume()
    project.symlink_to(project.parent)
    with refused("mount_unavailable"):
        sandbox.resume()
    sandbox.checkpoint(memory=False)
    project.unlink()
    project.mkdir()
    sandbox.resume()
    assert out(sandbox, "cat kept; ls /work") == "from the host"


def test_a_link_is_followed_only_if_no_sandbox_can_have_made_it(project):
    (own := project.parent / "own").symlink_to(project)
    sandbox = Sandbox.create(mounts={"/work": f"{own}:rw"})
    assert sandbox.info().mounts == {"/work": f"{project}:rw"}
    sandbox.stop()
    sandbox.update(mounts={})
    sandbox.terminate()
    (chain := project.parent / "chain").symlink_to(project / "absolute")
    for source in (project / "absolute", own / "up/outside", chain):
        with refused("invalid_mount") as caught:
            Sandbox.create(mounts={"/work": source})
        assert "may have made the link" in str(caught.value)


def test_an_import_has_no_mounts(project, tmp_path):
    Sandbox.create(mounts={"/work": project}).export(file := tmp_path / "export")
    imported = Sandbox.import_(file)
    assert imported.info().mounts == {}
    assert out(imported, "find /work /.torpor/volumes -type f", user="root") == ""


def test_what_cannot_be_mounted(home, project, volume):
    sources = ["", ":rw", "a\0b", project / "missing", f"{project}:wr", "/dev/null", "/proc/1", "/"]
    sources += [home.root, home.path / "volumes", home.env["TORPOR_CACHE"], f"{sys.prefix}:rw"]
    cases = [{"/work": source} for source in sources]
    cases += [{path: project} for path in ("work", "/", "/proc/x", "/data/in", "/etc/passwd")]
    cases += [{"/a": project, "/a/b": project}, {"/tmp": project / "note"}]
    for mounts in cases:
        with refused("invalid_mount"):
            Sandbox.create(mounts=mounts, volumes={"/data": volume})
    with refused("recover_with_writable_volume"):
        Sandbox.create(mounts={"/work": f"{project}:rw"}, recover=True)


def test_the_command_line(home, project):
    ran = home.cli("run", "--mount", "/work=project", "cat", "/work/note", cwd=project.parent)
    assert ran.stdout == "from the host\n"

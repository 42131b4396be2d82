"""The checks of a mounted folder that every runtime must pass, under any daemon."""

import os

from support.commands import out


def make_project(parent, owner=None):
    """A private folder with a file, and with links to a file and a folder beside it."""
    (project := parent / "project").mkdir(mode=0o700)
    (project / "note").write_text("from the host\n")
    (project / "note").chmod(0o600)
    (parent / "outside").write_text("not shared\n")
    (project / "absolute").symlink_to(parent / "outside")
    (project / "relative").symlink_to("../outside")
    (project / "up").symlink_to(parent)
    for path in (project, *project.iterdir()) if owner is not None and os.geteuid() == 0 else ():
        os.chown(path, owner, owner, follow_symlinks=False)
    return project


def check_writable(sandbox, project):
    """The project is at /work, with `:rw`. The sandbox is left at rest on disk."""
    assert out(sandbox, "cd /work; cat note; stat -c %U . note").split("\n") == [
        "from the host",
        "user",
        "user",
    ]
    for link in ("absolute", "relative", "up/outside"):
        assert "No such file" in sandbox.exec(f"cat /work/{link}", user="root").stderr
    out(
        sandbox,
        "set -e; cd /work; mkdir in; echo 1 > in/f; ln -s in/f link; chmod +x in/f; echo more >> note",
    )
    out(sandbox, "set -e; cd /work; cp /bin/true program; chown 7:8 program; chmod g+s in", user="root")
    opening = "import os; os.open('/work/made', os.O_CREAT, 0o4755)"
    assert "not permitted" in sandbox.exec(["python3", "-c", opening], user="root", timeout=120).stderr
    sandbox.exec("chmod u+s /work/program; chmod g+s /work/program", user="root")  # gVisor hides the refusal
    assert (project / "note").read_text() == "from the host\nmore\n"
    made = [(project / name).lstat() for name in ("in/f", "link", "program", "in")]
    assert {(each.st_uid, each.st_gid) for each in made} == {(project.stat().st_uid, project.stat().st_gid)}
    assert not any(each.st_mode & 0o6000 for each in made[:3]) and not os.listxattr(project / "in/f")
    out(sandbox, "chown 7:8 /work", user="root")
    sandbox.pause(tier="disk")
    (reader,) = sandbox.fork()
    assert out(reader, "stat -c %u:%g /work/in/f", user="root") == "7:8"
    assert (
        "Read-only"
        in reader.exec("for d in /work /.torpor/volumes/.mount-*; do touch $d/new; done", user="root").stderr
    )
    reader.terminate()
    assert not (project / "new").exists()

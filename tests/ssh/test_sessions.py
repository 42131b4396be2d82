"""Shells, commands and copies through OpenSSH's clients."""

import os
import random
import subprocess

from support.commands import out
from support.images import busybox_recipe
from support.ssh import Ssh, connected
from support.terminals import Screen
from support.waiting import until

from torpor import Sandbox

DATA = random.Random(0).randbytes(5 << 20)  # more than a channel's window, and than one write to a process


def ask(process, line):
    process.stdin.write(line + b"\n")
    return process.stdout.readline().strip()


def test_a_command_has_its_streams_and_its_exit_code(ssh):
    done = ssh("cat; echo oh >&2; exit 7", input=DATA, check=False)
    assert (done.returncode, done.stderr, done.stdout == DATA) == (7, b"oh\n", True)
    assert ssh("head -c 3", input=DATA).stdout == DATA[:3]  # it need not read all of its input


def test_a_session_has_the_whole_environment_and_not_the_clients_locale(ssh, box):
    done = ssh("env -0", env=os.environ | {"SENT": "1", "LANG": "xx_XX", "LC_ALL": "xx_XX"})
    expected = box.exec("env -0").stdout_bytes.split(b"\0")
    assert b"GREETING=hello there" in expected
    assert set(done.stdout.split(b"\0")) == {*expected, b"SENT=1"}


def test_the_command_line(box, home):
    words = ["sh", "-c", 'echo "$1" $USER; cat; exit 3', "-", "a  $b"]
    done = home.cli("ssh", box.name, "-u", "root", "--", *words, input="in", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, "a  $b root\nin", "")
    assert "[sandbox_not_found]" in home.cli("ssh", "nothing", check=False).stderr
    done = home.cli("ssh", box.name, check=False, env=os.environ | {"PATH": "/nonexistent"})
    assert "[ssh_missing]" in done.stderr


def test_a_terminal_is_a_login_shell_that_lets_the_sandbox_sleep(box):
    with Screen("ssh", box.name, rows=30, cols=100) as screen:
        screen.ask("kept=42; shopt -q login_shell && stty size", "30 100")
        screen.resize(40, 120)
        screen.ask("until stty size | grep 40; do sleep 0.1; done", "40.* 120")
        screen.ask("sh -c 'echo $((1 + 1))nd; exec sleep 600'", "2nd")
        screen.type("\x03")
        try:
            box.update(idle_timeout=1)
            until(lambda: box.info().state == "sleeping")
        finally:
            box.update(idle_timeout=None)
        screen.ask("echo $kept; exit 5", "42")
        assert screen.exit_code() == 5


def test_a_session_wakes_the_sandbox_and_survives_a_sleep_and_a_pause(ssh, box):
    box.sleep("disk")
    with ssh.start() as shell:
        assert ask(shell, b"kept=42; echo awake") == b"awake"
        box.sleep("disk")
        assert ask(shell, b"echo $kept") == b"42"
        box.pause()
        try:
            shell.stdin.write(b"kept=43\n")
            refused = ssh("true", check=False)
        finally:
            box.resume()
        assert refused.returncode == 255 and b"[sandbox_paused]" in refused.stderr
        assert ask(shell, b"echo $kept") == b"43"


def test_a_lost_client_hangs_up_on_its_command_and_not_on_nohup(box, tmp_path):
    script = "nohup sh -c 'echo up; exec sleep 601' & exec sleep 602"
    with Ssh(tmp_path, box).start(script) as client:
        assert client.stdout.readline() == b"up\n"
    until(lambda: box.exec(["pgrep", "-fx", "sleep 602"]).exit_code == 1)
    until(lambda: box.exec(["pkill", "-fx", "sleep 601"]).exit_code == 0)


def test_a_command_ends_when_nobody_reads_its_output(ssh, box):
    with ssh.start("exec yes unread") as client:
        assert client.stdout.readline() == b"unread\n"
        client.stdout.close()
        assert client.wait(60) == 141
    until(lambda: box.exec(["pgrep", "-fx", "yes unread"]).exit_code == 1)


def test_a_rollback_ends_a_session_with_an_error(sandbox, tmp_path):
    checkpoint = sandbox.checkpoint()
    with Ssh(tmp_path, sandbox).start("cat") as client:
        assert ask(client, b"up") == b"up"
        sandbox.rollback(checkpoint.id)
        assert client.wait(60) == 255 and b"[process_lost]" in client.stderr.read()


def make_tree(folder):
    (folder / "sub dir").mkdir(parents=True)
    (folder / "big").write_bytes(DATA)
    (folder / "empty").touch()
    (script := folder / "sub dir" / "é 'x'").write_text("#!/bin/sh\n")
    script.chmod(0o750)
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


def described(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {p.relative_to(folder): (p.stat().st_mode, p.stat().st_mtime, hash(p.read_bytes())) for p in files}


def test_scp_and_rsync_copy_a_tree_both_ways(ssh, box, tmp_path):
    tree = make_tree(tmp_path / "tree")
    rsync = ["rsync", "-a", "-e", f"ssh -F {ssh.config}"]
    ssh.run("scp", "-rp", tree, f"{ssh.host}:one")
    subprocess.run([*rsync, f"{ssh.host}:one/", tmp_path / "one"], check=True, timeout=120)
    subprocess.run([*rsync, f"{tree}/", f"{ssh.host}:two"], check=True, timeout=120)
    ssh.run("scp", "-rp", f"{ssh.host}:~/two", tmp_path / "two")
    assert described(tree) == described(tmp_path / "one") == described(tmp_path / "two")
    assert out(box, "stat -c %U one/big two/big; rm -r one two") == "user\nuser"
    assert b"Permission denied" in ssh.run("scp", tree / "empty", f"{ssh.host}:/etc/", check=False).stderr


def test_sftp(ssh, box, tmp_path):
    (tmp_path / "note").write_text("one two")
    box.files.write("/tmp/sftp/part", "one")
    out(box, "mkdir /tmp/sftp/many; cd /tmp/sftp/many; touch $(seq 450)")
    batch = """cd /tmp/sftp
        reput note part
        put -f note first
        rename first second
        -rename -l second part
        chmod 600 second
        ln second hard
        ln -s second soft
        mkdir gone
        rmdir gone
        rm hard
        -get missing
        ls -l
        ls -1 many
        df"""
    done = ssh.run("sftp", "-b", "-", ssh.host, input=batch.encode(), cwd=tmp_path)
    lines = [line.split() for line in done.stdout.decode().splitlines()]
    assert ["-rw-------", "1", "user", "user", "7", "second"] in [[*each[:5], each[-1]] for each in lines]
    assert sum(each[0].startswith("many/") for each in lines) == 450
    assert str(box.info().disk_mb << 10) == lines[-1][0]
    assert b"Failure" in done.stderr and b"not found" in done.stderr
    assert out(box, "cd /tmp/sftp; echo *; cat part soft") == "many part second soft\none twoone two"


def test_git_pushes_and_clones(ssh, box, tmp_path):
    env = os.environ | {"HOME": str(tmp_path), "GIT_SSH_COMMAND": f"ssh -F {ssh.config}"}
    out(box, "git init -q --bare -b main app.git")
    script = f"""git init -q -b main here; cd here; echo pushed > note; git add note
        git -c user.name=a -c user.email=a@example.com commit -qm first
        git push -q {ssh.host}:app.git main; git clone -q ssh://{ssh.host}/~/app.git ../back"""
    subprocess.run(["sh", "-ec", script], env=env, cwd=tmp_path, check=True, timeout=120)
    assert out(box, "git -C app.git show main:note") == "pushed"
    assert (tmp_path / "back/note").read_text() == "pushed\n"


def test_an_image_with_one_static_program_and_a_full_disk(home, tmp_path):
    image = busybox_recipe(tmp_path).env(FROM="image").workdir("/srv")
    (tmp_path / "note").write_text("sent")
    (tmp_path / "big").write_bytes(DATA * 4)
    with connected(Sandbox.create(image=image, disk_mb=16)) as ssh:
        ssh.run("scp", tmp_path / "note", f"{ssh.host}:")
        assert ssh.run("ssh", ssh.host, input=b"echo $FROM $PWD; cat note").stdout == b"image /srv\nsent"
        full = ssh.run("scp", tmp_path / "big", f"{ssh.host}:", check=False)
        assert full.returncode and b"No space left" in full.stderr
        ssh.run("scp", f"{ssh.host}:/bin/busybox", tmp_path)
    assert (tmp_path / "busybox").stat().st_size == os.path.getsize("/bin/busybox")

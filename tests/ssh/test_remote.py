"""ssh and `torpor forward` against a server with TLS and keys."""

import pytest
from support.serving import serve
from support.ssh import ECHO, Ssh, connected, dial, echoed, forwarding, ping

from torpor import Sandbox


def test_keys_and_roles_apply(new_home, tmp_path):
    with serve(home := new_home(), "--tls-self-signed") as server:
        sandbox = Sandbox.create(name="far", egress=["example.com"])
        sandbox.spawn(["python3", "-c", ECHO], service=True)
        for key, code in (
            (server.key("reviewer"), "forbidden"),
            (server.key("agent", egress=[]), "forbidden"),
            (server.key(project="other"), "sandbox_not_found"),
        ):
            with server.acting_as(key):
                done = Ssh(tmp_path, sandbox)("touch made", check=False)
                assert done.returncode == 255 and f"[{code}]".encode() in done.stderr
                assert f"[{code}]" in home.cli("forward", "far", "0:7000", check=False).stderr
        with server.acting_as(server.key("reviewer")):
            done = Ssh(tmp_path, sandbox).run("ssh", "-W", "localhost:7000", "far.torpor", check=False)
            assert done.returncode == 255 and b"[forbidden]" in done.stderr

        with (
            server.acting_as(key := server.key("agent", name="laptop")),
            connected(sandbox) as ssh,
            forwarding(sandbox, 7000) as (_, port),
            ssh.start("ls; echo up; cat") as session,
        ):
            assert session.stdout.readline() == b"up\n"
            assert echoed(dial(port), b"far") == b"far"
            ping(held := dial(port))
            server.local.delete(f"/v1/keys/{key}").raise_for_status()
            assert session.wait(60) == 255 and b"[key_revoked]" in session.stderr.read()
            with pytest.raises(ConnectionResetError), held:
                held.recv(1)
        assert [each.actor for each in sandbox.events() if each.kind == "exec"] == ["laptop"]


def test_a_session_and_a_forward_go_on_after_the_daemon_is_killed(new_home, tmp_path):
    home, sandbox = new_home(), Sandbox.create()
    sandbox.spawn(["python3", "-c", ECHO], service=True)
    with Ssh(tmp_path, sandbox).start("cat") as session, forwarding(sandbox, 7000) as (_, port):
        for line in (b"before\n", b"after\n"):
            session.stdin.write(line)
            assert session.stdout.readline() == line
            assert echoed(dial(port), line) == line
            if line == b"before\n":
                home.kill_daemon()


def test_a_recovery_that_repeats_output_ends_the_session(new_home, tmp_path):
    home = new_home(TORPOR_RECOVERY_CHECKPOINT_AGE="1h")
    sandbox = Sandbox.create(recover=True)
    with Ssh(tmp_path, sandbox).start() as shell:
        shell.stdin.write(b"echo once\n")
        assert shell.stdout.readline() == b"once\n"
        home.kill_guest(sandbox)
        assert shell.wait(60) == 255 and b"[output_lost]" in shell.stderr.read()
        assert shell.stdout.read() == b""

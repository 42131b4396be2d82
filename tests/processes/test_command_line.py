import ctypes
import json
import random
import signal
import subprocess
from pathlib import Path

import pytest
from support.homes import TORPOR
from support.terminals import Screen
from support.waiting import until

from torpor import Sandbox


def started(*arguments):
    return subprocess.Popen([*TORPOR, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_exec_takes_options_and_passes_on_the_exit_code(box, home):
    options = ("-u", "root", "--cwd", "/tmp", "-e", "A=b=c")
    done = home.cli("exec", box.id, *options, "--", "echo $USER $PWD $A; echo no >&2; exit 42", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (42, "root /tmp b=c\n", "no\n")
    assert home.cli("exec", "-u", "root", box.id, "id", "-u", "-n").stdout == "root\n"
    assert home.json("exec", box.id, "echo hi")["stdout"] == "hi\n"
    assert home.cli("exec", box.id, "--timeout", "0.2s", "--", "sleep", "99", check=False).returncode == 124
    assert home.cli("exec", box.id, "--", "nothing", "here", check=False).returncode == 127


def test_exec_streams_both_ways(box, home):
    data = random.Random(2).randbytes(6 << 20)
    assert home.cli("exec", box.id, "--", "cat", input=data, text=False).stdout == data
    with started("exec", box.id, "--", "cat") as cli:
        cli.stdin.write(b"early\n")
        cli.stdin.flush()
        assert cli.stdout.readline() == b"early\n"
    assert cli.returncode == 0


def test_ctrl_c_reaches_the_command_and_a_third_kills_it(box):
    with started(
        "exec", box.id, "--", "trap 'echo caught' INT; echo up; for i in {1..9}; do sleep 9; done"
    ) as cli:
        assert cli.stdout.readline() == b"up\n"
        for _ in range(2):
            until(lambda: box.exec(["pgrep", "-fx", "sleep 9"]).stdout)
            cli.send_signal(signal.SIGINT)
            assert cli.stdout.readline() == b"caught\n"
        cli.send_signal(signal.SIGINT)
        assert cli.wait(60) == 137


def test_a_closed_pipe_ends_the_command(box):
    with started("exec", box.id, "--", "yes") as cli:
        cli.stdout.readline()
        cli.stdout.close()
        assert cli.wait(60) == 141
    until(lambda: box.exec("pgrep yes").exit_code == 1)


def test_run_cleans_up_however_it_ends(home):
    before = Sandbox.list()
    done = home.cli("run", "-e", "A=1", "--", "sh", "-c", "cat; echo $A; exit 3", input="in ", check=False)
    assert (done.returncode, done.stdout) == (3, "in 1\n")
    assert "user_not_found" in home.cli("run", "-u", "ghost", "--", "true", check=False).stderr
    with started("run", "--", "echo up; sleep 99") as cli:
        cli.stdout.readline()
        cli.send_signal(signal.SIGINT)
        assert cli.wait(60) == 130
    assert Sandbox.list() == before


def test_logs_ps_and_kill(box, home):
    home.cli("exec", box.id, "--name", "job", "--", "echo one; read; echo two; sleep 99")
    assert [each["name"] for each in home.json("ps", box.id)] == ["job"]
    with started("logs", box.id, "job", "--follow") as cli:
        assert cli.stdout.readline() == b"one\n"
        box.process("job").write("\n")
        assert cli.stdout.readline() == b"two\n"
        assert home.cli("logs", box.id).stdout == "one\ntwo\n"
        assert home.json("kill", box.id, "job")["state"] == "exited"
        assert cli.wait(60) == 0
    assert json.loads(home.cli("logs", box.id, "job", "--offset", 4, "--json").stdout)["text"] == "two\n"
    assert "exited 137" in home.cli("ps", box.id, "--all").stdout
    assert "process_not_found" in home.cli("attach", box.id, check=False).stderr


def test_a_shell_is_a_real_terminal(box):
    with Screen("shell", box.id, rows=30, cols=100) as screen:
        screen.ask("stty size", "30 100")
        screen.ask(
            "bash -c 'trap \"stty size; exit\" WINCH; echo $((6*7)); while sleep .1; do :; done'", "42"
        )
        screen.resize(40, 120)
        screen.expect("40 120")
        screen.ask("sleep 4000", "\n")
        until(lambda: box.exec("pgrep -x sleep").stdout)
        screen.type("\x03")
        screen.ask("echo code $?", "code 130")
        screen.ask("stty raw; echo $((6*8)); head -c 3 | od -An -tx1; stty sane", "48")
        screen.type("\x03\x1a\r")
        screen.expect("03 1a 0d")
        screen.ask("exit 6", "exit")
        assert screen.exit_code() == 6


def test_detach_scrollback_and_two_viewers(box):
    with Screen("shell", box.id, "--name", "work") as screen:
        screen.ask(r"X=kept; printf '\e[6n'; echo past$((1+1))", "past2")
        screen.type("\x1d")
        screen.expect("detached")
        assert screen.exit_code() == 0
    with Screen("attach", box.id) as one, Screen("attach", box.id, "work", "--detach-key", "ctrl-q") as two:
        for screen in (one, two):
            assert b"\x1b[6n" not in screen.expect("(?s).*past2")[0]
        one.ask("echo $X-1", "kept-1")
        two.expect("kept-1")
        two.type("\x11")
        assert two.exit_code() == 0
        one.ask("exit", "exit")
        assert one.exit_code() == 0


@pytest.mark.slow
def test_a_shell_goes_on_after_rests_and_a_fork_has_its_own(home, sandbox):
    with Screen("shell", sandbox.id) as screen:
        screen.ask("X=1; echo set$X", "set1")
        sandbox.pause(tier="disk")
        screen.type("lost")
        screen.expect("input was dropped")
        sandbox.resume()
        screen.type("echo paused$X\r")
        screen.expect(r"(?s)paused1.*\$ $")  # a sleeping shell would keep its prompt to itself
        sandbox.sleep(tier="disk")
        home.kill_daemon()
        until(lambda: home.pid)
        assert sandbox.info().state == "sleeping"
        screen.type("echo slept$X\r")
        screen.expect("slept1")
        with Screen("attach", sandbox.fork()[0].id) as copy:
            copy.expect("slept1")
            copy.ask("X=$((X+1)); echo fork$X", "fork2")
        screen.ask("echo source$X", r"source1")
        sandbox.terminate()
        screen.expect("sandbox_terminated")
        assert screen.exit_code() == 1


def test_sudo_on_a_terminal(box):
    with Screen("exec", "-it", box.id, "--", "bash") as screen:
        screen.ask("sudo sh -c 'test -t 0 && test -t 1 && echo $((6*7)) && read a && echo got$a'", "42")
        screen.type("it\r")
        screen.expect("gotit")
        for line, prompt in (("sudo sleep 4000", r"\$ $"), ("sudo -i\rsleep 4000", "# $")):
            screen.ask(line, "\n")
            until(lambda: box.exec("pgrep -u root -x sleep").stdout)
            screen.type("\x03")
            screen.ask("echo code $?", "code 130", prompt)
        screen.ask("exit 4", "logout", "# $")
        screen.ask("exit", "exit")
        assert screen.exit_code() == 4


def test_a_shell_reads_piped_input(box, home):
    done = home.cli("shell", box.id, input="echo $((6*7)); exit 3\n", check=False)
    assert done.returncode == 3 and "42" in done.stdout
    assert "7\n" in home.cli("shell", box.id, input="echo $((3+4))\n").stdout


def test_a_signal_is_passed_on_although_it_does_not_interrupt_the_wait_for_output(box):
    """So it goes with one that comes just before the wait begins, or that another thread takes."""
    with started("exec", box.id, "--", "echo up; exec sleep 50") as cli:
        assert cli.stdout.readline() == b"up\n"
        main = Path(f"/proc/{cli.pid}/task/{cli.pid}")
        until(lambda: "State:\tS" in (main / "status").read_text())
        other = next(int(each.name) for each in main.parent.iterdir() if each != main)
        assert ctypes.CDLL(None).tgkill(cli.pid, other, signal.SIGTERM) == 0
        assert cli.wait(60) == 128 + signal.SIGTERM

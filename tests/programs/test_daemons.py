"""Programs that put themselves in the background return, and go on there."""

import pytest
from support.ordinary_programs import outlives_the_parent_of_its_commands
from support.programs import shell
from support.waiting import until

from torpor import Sandbox

PG_CTL = "/usr/lib/postgresql/15/bin/pg_ctl -D /etc/postgresql/15/main -l /tmp/pg.log start"
DAEMONS = {  # by a pattern for the process that stays
    "^sshd: ": "/usr/sbin/sshd",  # it stays in the foreground if its parent is PID 1
    "^nginx: master": "nginx",
    "^redis-server ": "redis-server --daemonize yes",
    "^ssh-agent": "ssh-agent",
    "^gpg-agent": "gpg-agent --daemon",
    "^sleep 901": "tmux new -d sleep 901",
    "bin/postgres ": f"sudo -u postgres {PG_CTL}",  # from /root, which is closed to that user
    "sleep 902": "start-stop-daemon --start --background --name none --startas /bin/sleep -- 902",
    "^sleep 903": "setsid sleep 903",
    "^sleep 904": "nohup sleep 904 &",
}


@pytest.mark.long
def test_real_daemons(home, tools):
    sandbox = Sandbox.create(image=tools)
    shell(sandbox, "mkdir -p /run/sshd", user="root")
    for pattern, command in DAEMONS.items():
        result = sandbox.exec(command, user="root", timeout=60)
        assert (result.exit_code, result.timed_out) == (0, False), (command, result.stderr)
        until(lambda pattern=pattern: sandbox.exec(["pgrep", "-f", pattern]).exit_code == 0)


def test_a_commands_parent_is_not_pid_1_and_may_be_killed(sandbox):
    outlives_the_parent_of_its_commands(sandbox)
    assert sandbox.exec("sudo sh -c 'echo $PPID'").stdout != "1\n"
    for _ in range(10):  # the parent may die before it has told of the start
        assert sandbox.exec("echo >> /runs; kill -9 -1; exit 3", user="root").exit_code == 3
    assert sandbox.files.read("/runs") == b"\n" * 10


def test_killing_every_python_spares_the_sandbox(sandbox):
    for options in ("-9", "-9 -f"):
        program = sandbox.spawn(["python3", "-c", "import time; time.sleep(600)"])
        shell(sandbox, f"pkill {options} 'pytho[n]'", user="root")
        assert program.wait(60).exit_code == 137
    assert shell(sandbox, "ps -o comm=,args= 1").split() == ["torpor-init", "torpor-init"]


def test_a_replay_keeps_pids_with_or_without_the_pool_and_the_spawner(new_home):
    home, sandbox = new_home(TORPOR_POOL_SIZE="1"), Sandbox.create(recover=True)  # the pool is still empty
    told = [shell(sandbox, "echo $$ | tee -a pids")]
    shell(sandbox, "kill -9 $PPID", user="root")
    told.append(shell(sandbox, "echo $$ | tee -a pids"))
    until(lambda: home.json("daemon", "status")["pool"]["ready"])
    home.kill_guest(sandbox)
    assert sandbox.files.read_text("pids").split() == told

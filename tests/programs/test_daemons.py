"""Programs that put themselves in the background return, and go on there."""

import pytest
from support.images import image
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


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_real_daemons(home):
    sandbox = Sandbox.create(image=image("tools"))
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

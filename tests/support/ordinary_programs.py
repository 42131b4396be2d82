"""What ordinary programs expect of a machine, on any runtime."""

from support.programs import shell
from support.sites import PORT, SERVER, get

EDITS = {"hosts": "10.1.2.3 db.test", "resolv.conf": "search corp.test", "hostname": "# a note"}
SLOW_SERVER = ["sh", "-c", 'sleep 1; exec "$@"', "-", *SERVER]


def edit_etc(sandbox):
    shell(
        sandbox, " && ".join(f"sed -i '$a {line}' /etc/{name}" for name, line in EDITS.items()), user="root"
    )


def assert_etc(sandbox, *, edited=True):
    added = {name: f"{line}\n" * edited for name, line in EDITS.items()}
    assert {name: sandbox.files.read_text(f"/etc/{name}") for name in EDITS} == {
        "hosts": "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
        f"127.0.1.1\t{sandbox.id}\n{added['hosts']}",
        "resolv.conf": f"nameserver 169.254.77.1\noptions timeout:5 attempts:2\n{added['resolv.conf']}",
        "hostname": f"{sandbox.id}\n{added['hostname']}",
    }
    assert shell(sandbox, "hostname; hostname -i").split() == [sandbox.id, "127.0.1.1"]


def holds_a_request_after_a_start(sandbox):
    sandbox.spawn(SLOW_SERVER, service=True)
    web = sandbox.listener(PORT)
    sandbox.stop()
    sandbox.start()
    assert get(web).status_code == 200


def outlives_the_parent_of_its_commands(sandbox):
    older = sandbox.spawn("read -r code; exit $code")
    assert int(shell(sandbox, "echo $PPID")) > 1
    for signal in ("TERM", "STOP", "KILL"):
        assert sandbox.exec(f"kill -{signal} $PPID; exit 7", user="root").exit_code == 7
        assert int(shell(sandbox, ["sh", "-c", "echo $PPID"])) > 1
    older.write("9\n")
    assert older.wait(60).exit_code == 9

"""Databases and a developer's tools go on from state that is only in memory. See docs/programs.md."""

import pytest
from support import gvisor
from support.autosaves import crash_and_start, saved
from support.images import image
from support.programs import Dialogue, shell, survivors
from support.waiting import until

from torpor import Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LOOP = """int main(void) {
    int total = 0;
    for (int i = 1; i <= 100; i++) {
        total += i;
    }
    return total % 256;
}
"""
MAKEFILE = """program: busy.o held.o
\tgcc -o $@ $^
%.o: %.c
\tgcc -O2 -c $<
"""
HELD = """#include <stdio.h>
unsigned all(unsigned);
#include "rest.h"
"""
REST = 'int main(void) { printf("%u", all(1)); }\n'


@pytest.fixture
def box(home, tools):
    return Sandbox.create(image=tools)


def start_postgresql(box):
    if not gvisor.is_recent():  # it names no peer
        shell(box, "sudo sed -i 's/peer$/trust/' /etc/postgresql/*/main/pg_hba.conf")
    shell(box, "sudo service postgresql start && sudo -u postgres createuser -s user && createdb")


def test_postgresql_under_load_is_sound_after_a_crash(new_home, tools):
    home = new_home(TORPOR_AUTOSAVE="6s")  # busy files are saved only after half of this
    box = Sandbox.create(image=image(tools))
    start_postgresql(box)
    shell(box, "pgbench -qi")
    load = box.spawn("pgbench -c 2 -T 200")
    until(lambda: shell(box, "psql -Atc 'select count(*) > 0 from pgbench_history'") == "t")
    saved(box)
    assert load.info().state == "running"
    crash_and_start(home, box)
    shell(box, "sudo service postgresql start && psql -c 'create extension amcheck'")
    shell(box, "/usr/lib/postgresql/*/bin/pg_amcheck --heapallindexed")
    tables = {"accounts": "abalance", "tellers": "tbalance", "branches": "bbalance", "history": "delta"}
    sums = {shell(box, f"psql -Atc 'select sum({c}) from pgbench_{t}'") for t, c in tables.items()}
    assert len(sums) == 1 and sums != {""}


@pytest.mark.long
def test_postgresql_commits_an_open_transaction(box):
    start_postgresql(box)
    shell(box, "psql -c 'create table notes (word text)'")
    psql = Dialogue.start(box, "psql", "psql -At")
    psql.ask("begin; insert into notes values ('before');", "INSERT 0 1")
    identity = "select 'is ' || pg_backend_pid() || '/' || txid_current() || '.';"
    transaction = psql.ask(identity, r"is (\d+/\d+)\.")

    for name, each in survivors(box).items():
        psql, read = Dialogue(each, "psql"), "psql -Atc 'select word from notes order by word'"
        assert psql.ask(identity, r"is (\d+/\d+)\.") == transaction
        psql.ask(f"insert into notes values ('{name}');", "INSERT 0 1")
        assert shell(each, read) == ""
        psql.ask("commit;", "COMMIT")
        assert shell(each, read).split() == ["before", name]


def test_redis_keeps_its_keys_and_a_subscriber(box):
    server = Dialogue.start(box, "redis", "redis-server --save '' --appendonly no")
    server.expect("Ready to accept")
    shell(box, "seq 1000 | sed 's/.*/set key& value&/' | redis-cli")
    Dialogue.start(box, "subscriber", "redis-cli subscribe news").expect("news\n1\n")

    for name, each in survivors(box).items():
        assert shell(each, "redis-cli dbsize; redis-cli get key777").split() == ["1000", "value777"]
        subscriber = Dialogue(each, "subscriber")
        assert shell(each, f"redis-cli publish news {name}") == "1"
        assert subscriber.expect(r"message\nnews\n(\w+)\n") == name
        assert shell(each, "find . -name '*.rdb' -o -name '*.aof'") == ""


@pytest.mark.long
def test_gdb_steps_on_from_a_breakpoint(box):
    box.files.write("loop.c", LOOP)
    shell(box, "gcc -g -o loop loop.c")
    gdb = Dialogue.start(box, "gdb", "gdb -q ./loop")
    gdb.ask("break 4 if i == 10\nrun", r"Breakpoint 1, main .*\(gdb\) ")

    for each in survivors(box).values():
        gdb = Dialogue(each, "gdb")
        assert gdb.ask("print total", r"= (\d+)\n") == "45"
        if not gvisor.is_recent():  # a single step must not be the first thing that a restored thread does
            gdb.ask("print (int) getpid()", r"= \d+\n")
        gdb.ask("step", r"3\s+for ")
        assert gdb.ask("print total", r"= (\d+)\n") == "55"
        assert int(gdb.ask("continue", r"exited with code (\d+)\]"), 8) == 5050 % 256


def test_pdb_steps_on_from_a_breakpoint(sandbox):
    sandbox.files.write("sum.py", "total = 45\nbreakpoint()\ntotal += 10\nprint('total is', total)\n")
    Dialogue.start(sandbox, "pdb", "python3 -u sum.py").expect(r"\(Pdb\) ")

    for each in survivors(sandbox).values():
        pdb = Dialogue(each, "pdb")
        assert pdb.ask("p total", r"(\d+)\n") == "45"
        pdb.ask("step", "-> print")
        assert pdb.ask("continue", r"total is (\d+)\n") == "55"


@pytest.mark.long
def test_tmux_keeps_an_editors_unsaved_buffer(box):
    def shows(sandbox, text):
        until(lambda: text in sandbox.exec("tmux capture-pane -p").stdout, every=0.2)

    client = box.spawn("tmux new-session nano draft.txt", name="tmux", pty=True)
    shows(box, "GNU nano")
    client.write("typed before, ")
    shows(box, "typed before,")

    for name, each in survivors(box).items():
        client = each.process("tmux")
        client.write(f"and in the {name}")
        shows(each, f"typed before, and in the {name}")
        assert not each.files.exists("draft.txt")
        for keys, prompt in (("\x18", "Save modified buffer"), ("y", "File Name to Write")):
            client.write(keys)
            shows(each, prompt)
        client.write("\r")
        assert client.wait(60).exit_code == 0
        assert each.files.read_text("draft.txt") == f"typed before, and in the {name}\n"


@pytest.mark.long
def test_a_running_compile_gives_the_same_program(box):
    """One compiler is at work. The other waits mid-file on a FIFO, so the build cannot end too soon."""
    body = "for (unsigned i = 0; i < x % 64; i++) x = x * {0} + (x >> i % 7) / (i + {0}); return x;"
    functions = [f"unsigned f{n}(unsigned x) {{ {body.format(2 * n + 3)} }}\n" for n in range(200)]
    calls = "".join(f"x = f{n}(x);" for n in range(len(functions)))
    box.files.write("busy.c", f"{''.join(functions)}unsigned all(unsigned x) {{ {calls} return x; }}\n")
    for path, text in (("Makefile", MAKEFILE), ("held.c", HELD), ("rest.h", REST)):
        box.files.write(path, text)
    outcome = "sha256sum program busy.o held.o && ./program"
    undisturbed = shell(box, f"make -sj2 && {outcome}")
    shell(box, "rm program *.o rest.h && mkfifo rest.h")
    box.spawn("make -sj2", name="make")
    box.spawn("exec > rest.h; touch opened; exec cat", name="feed")
    until(lambda: box.files.exists("opened"), 120)

    for each in survivors(box).values():
        assert not each.files.exists("program")
        each.process("feed").write(REST, close=True)
        built = each.process("make").wait(240)
        assert (built.exit_code, built.stderr) == (0, "")
        assert shell(each, outcome) == undisturbed

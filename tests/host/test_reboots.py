"""Real reboots and a power cut, on the emulated host.

Since a boot is slow, the tests share one machine and one sandbox.
"""

import datetime
import json
import re

import pytest
from support.emulated import USER, EmulatedHost

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SETTINGS = 'pool_size = 0\nautosave = "30s"\n'
# Each transaction adds a row and counts it elsewhere, so a mixture of two moments shows.
WRITER = """
import os, sqlite3
db = sqlite3.connect("load.db")
db.executescript("create table rows(filler); create index by_filler on rows(filler);"
                 "create table total(count); insert into total values (0);")
for _ in range(1_000_000):
    with db:
        db.execute("insert into rows values (?)", (os.urandom(200),))
        db.execute("update total set count = count + 1")
    print(flush=True)
"""
READER = """
import json, sqlite3
query = "select *, (select count(*) from rows) from pragma_integrity_check, total"
print(json.dumps(sqlite3.connect("load.db").execute(query).fetchall()))
"""


class Work:
    """The sandbox, with a process whose state is in its memory alone."""

    def __init__(self, host):
        self.evaluate = host.evaluate
        self._count, self._who = self.evaluate("start_counter(Sandbox.create(name='work'))")
        self.instance = None  # the id of its guest at the latest check

    def check(self, first=""):
        """Fails unless the same process goes on, under the kernel's limits."""
        self._count += 1
        limits = "eventually(lambda: 'max' not in (found := limits_of(box)).values() and found)"
        expression = f"[add(box := Sandbox.get('work'), 1), box.info().instance_id, {limits}]"
        answer, self.instance, limits = self.evaluate(expression, first)
        assert answer == [self._count, self._who]
        assert (limits["cpu.max"], limits["memory.swap.max"]) == ("100000", "0") and limits[
            "memory.max"
        ].isdigit()


@pytest.fixture(scope="module")
def host():
    with EmulatedHost(python_only=True, settings=SETTINGS) as host:
        yield host


@pytest.fixture(scope="module")
def work(host):
    return Work(host)


@pytest.fixture(scope="module")
def service(host, work):
    """From here on the daemon is a service. It has adopted the sandbox of a client's daemon."""
    host.run(f"loginctl enable-linger {USER}", root=True)
    host.run("torpor daemon install --now")
    work.check("await_daemon()")


def reboot(host):
    host.reboot()
    journal = host.run("journalctl --boot=-1 --output=cat _PID=1", root=True).stdout
    assert "Reached target reboot.target" in journal or "Stopped user@" in journal
    assert "timed out" not in journal and "SIGKILL" not in journal, journal


def test_a_reboot_keeps_the_process_under_a_daemon_that_a_client_started(host, work):
    work.check()  # the session that started it has logged out
    # The daemon is in a scope of the user's manager, for which Ubuntu waits only 5 s.
    drop_in = "/run/systemd/system/user@.service.d"
    impatient = f"mkdir {drop_in}; printf '[Service]\\nTimeoutStopSec=1\\n' > {drop_in}/a.conf"
    host.run(f"{impatient}; systemctl daemon-reload", root=True)
    host.reboot()
    work.check()


@pytest.mark.hosts
def test_a_reboot_keeps_the_process_that_the_service_adopted(host, work, service):
    reboot(host)
    # It wakes with no call to it.
    work.check("""await_daemon()
assert any(time.sleep(0.5) or Sandbox.get('work').info().state == 'running' for _ in range(480))""")


@pytest.mark.hosts
def test_a_restart_of_the_service_leaves_the_guest_and_a_reboot_keeps_the_process(host, work, service):
    instance = work.instance
    host.run("systemctl --user daemon-reload && systemctl --user restart torpor")
    work.check("await_daemon()")
    assert work.instance == instance
    reboot(host)
    work.check("await_daemon()")
    assert work.instance != instance


def test_a_power_cut_keeps_a_database_under_load_sound_and_as_new_as_it_is_said_to_be(host, work):
    # How long a save takes here depends on the emulator, so this waits for one that holds known commits.
    load = f"""box = Sandbox.get('work')
writer, commits = box.spawn(['python3', '-c', {WRITER!r}]), 0
for chunk in writer.output():
    assert chunk.stream == 'stdout', chunk
    if (commits := commits + len(chunk.data)) >= 20:
        break
counted_at = time.time()
assert any(time.sleep(3) or (box.info().files_saved_at or 0) > counted_at for _ in range(300)), box.info()"""
    state, commits, saved_at = host.evaluate(
        "[writer.info().state, commits, box.info().files_saved_at]", load, timeout=1200
    )
    assert state == "running"
    cut_at = float(host.run("echo lost > /root/unflushed; date +%s.%N", root=True).stdout)
    host.cut_power()
    host.power_on()
    assert host.run("test -s /root/unflushed", root=True, check=False).returncode  # so the cut was a real one

    started, found = host.evaluate(
        f"[started.stderr, Sandbox.get('work').exec(['python3', '-c', {READER!r}], check=True).stdout]",
        "started = subprocess.run(['torpor', 'start', 'work'], capture_output=True, text=True)\n"
        "assert not started.returncode, started.stderr",
    )
    ((integrity, counted, rows),) = json.loads(found)
    assert (integrity, counted) == ("ok", rows) and rows >= commits
    said = datetime.datetime.fromisoformat(re.search(r"as they were at (.*?) UTC", started)[1] + "Z")
    assert saved_at - 1 <= said.timestamp() <= cut_at + 1  # it says whole seconds

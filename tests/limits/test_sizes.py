"""Each hog here takes a bounded amount, so that a limit that fails does the host no harm."""

import os

import pytest
from support.commands import out
from support.waiting import refused, until

from torpor import Sandbox
from torpor.features.limits.enforcer import ceiling
from torpor.runtime import cgroups

SPIN = """
import time
end = time.time() + 4
while time.time() < end: pass
"""
FORK = """
import os, sys, time
made = 0
for _ in range(int(sys.argv[1])):
    try:
        if not os.fork():
            time.sleep(60)
            os._exit(0)
        made += 1
    except BlockingIOError:
        pass
print(made, flush=True)
time.sleep(float(sys.argv[2]))
"""
HOLD = "import time; held = [b'x' * 2**20 for _ in range({})]; print(flush=True); time.sleep({})"


def hog(megabytes, seconds=30):
    return ["python3", "-c", HOLD.format(megabytes, seconds)]


def events(sandbox, kind):
    return [each.data for each in sandbox.events() if each.kind == kind]


def sizes(sandbox):
    script = "nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / /tmp /dev/shm | tail -n +2"
    return list(map(int, out(sandbox, script).split()))


def guest_memory(home):
    (keeper,) = home.keepers().values()
    with open(f"/proc/{keeper}/task/{keeper}/children") as file:
        links = [link for pid in file.read().split() for link in os.scandir(f"/proc/{pid}/fd")]
    return sum(link.stat().st_blocks * 512 for link in links if "runsc-memory" in os.path.realpath(link))


def test_the_guest_sees_its_own_size(home):
    small = Sandbox.create(cpus=0.25, memory_mb=256, disk_mb=64)
    assert sizes(small) == [1, 256, 64, 64, 128]
    small.pause(tier="disk")
    small.resume()
    assert sizes(small) == [1, 256, 64, 64, 128]
    cores = min(2, len(os.sched_getaffinity(0)))
    assert sizes(Sandbox.create(cpus=2, memory_mb=2048)) == [cores, 2048, 10240, 10240, 1024]


def test_out_of_memory_kills_the_largest_process_alone(method):
    sandbox, neighbour = Sandbox.create(memory_mb=256), Sandbox.create(memory_mb=256)
    modest = [each.spawn(hog(40, 120)) for each in (sandbox, neighbour)]
    for process in modest:
        next(process.output())
    for _ in range(2):
        assert sandbox.exec(hog(700), timeout=90).exit_code == 137
    told = until(lambda: len(found := events(sandbox, "out_of_memory")) >= 2 and found)
    assert [(each["command"], each["memory_mb"]) for each in told] == [("python3", 256)] * 2
    for each, process in zip((sandbox, neighbour), modest, strict=True):
        assert each.exec(f"kill -0 {process.pid}").exit_code == 0
    assert not events(neighbour, "out_of_memory")


def test_a_guest_that_outgrows_its_limit_with_no_daemon_is_dealt_with_by_the_next(new_home):
    home = new_home()
    sandbox = Sandbox.create(memory_mb=128)
    process = sandbox.spawn(["sh", "-c", 'sleep 3; exec "$@"', "sh", *hog(300, 90)])
    home.kill_daemon()
    until(lambda: guest_memory(home) > 280 << 20)
    assert process.wait(90).exit_code == 137
    assert out(sandbox, "echo alive") == "alive"


def test_memory_that_no_process_maps_counts_too(home):
    sandbox = Sandbox.create(memory_mb=128)
    script = "import os, time; f = os.memfd_create('m'); [os.write(f, bytes(2**20)) for _ in range(200)]"
    assert sandbox.exec(["python3", "-c", f"{script}; time.sleep(60)"]).exit_code == 137
    assert out(sandbox, "sleep 1; echo alive") == "alive"


def test_a_quiet_guest_is_still_watched(home):
    process = Sandbox.create(memory_mb=128).spawn(["sh", "-c", 'sleep 3; exec "$@"', "sh", *hog(300, 90)])
    assert process.wait(90).exit_code == 137


def test_a_new_memory_limit_holds_at_once(method):
    sandbox = Sandbox.create(memory_mb=128)
    sandbox.update(memory_mb=1024)
    process = sandbox.spawn(hog(700, 120))
    next(process.output())
    sandbox.update(memory_mb=256)
    assert process.wait(60).exit_code == 137
    assert [each["memory_mb"] for each in until(lambda: events(sandbox, "out_of_memory"))] == [256]
    sandbox.stop()
    sandbox.start()
    assert sizes(sandbox)[1] == 256


@pytest.mark.slow
def test_files_are_on_disk_and_do_not_count_as_memory(home):
    sandbox = Sandbox.create(memory_mb=128)
    out(sandbox, "for f in /tmp/big big; do dd if=/dev/zero of=$f bs=1M count=550 status=none; done; sleep 1")
    assert not events(sandbox, "out_of_memory")
    assert "No space left" in sandbox.exec("head -c 100M /dev/zero > /dev/shm/big").stderr

    # Its files are more than its ceiling, and a save and a restore pass all of them through the page cache.
    assert sandbox.pause(tier="disk").saved
    sandbox.resume()
    assert out(sandbox, "stat -c %s /tmp/big big").split() == [str(550 << 20)] * 2
    assert not events(sandbox, "out_of_memory")


def test_the_limit_holds_after_a_save(home):
    sandbox, place = Sandbox.create(memory_mb=128), cgroups.places().get("memory")
    sandbox.checkpoint()
    if place is not None:
        group = place.folder / f"torpor-{sandbox.info().instance_id}"
        file = group / ("memory.high" if place.version == 2 else "memory.limit_in_bytes")
        until(lambda: int(file.read_text()) == ceiling(128))
    assert sandbox.exec(hog(300), timeout=90).exit_code == 137


def test_a_quarter_of_a_cpu_holds_also_after_a_save(method):
    sandbox = Sandbox.create(cpus=0.25)
    sandbox.checkpoint()
    before = sandbox.usage().cpu_seconds
    out(sandbox, ["python3", "-c", SPIN])
    assert 0.1 < sandbox.usage().cpu_seconds - before < 2
    sandbox.spawn(["python3", "-c", SPIN])
    for _ in range(3):
        sandbox.pause()
        sandbox.resume()
        assert out(sandbox, "echo alive") == "alive"


def test_an_update_lowers_the_cpu_limit_at_once(method):
    sandbox = Sandbox.create()
    assert sandbox.update(cpus=0.25).applied == ["cpus"]
    before = sandbox.usage().cpu_seconds
    out(sandbox, ["python3", "-c", SPIN])
    assert 0.1 < sandbox.usage().cpu_seconds - before < 2.5


def test_a_full_disk_can_be_saved_and_cleaned(home):
    sandbox = Sandbox.create(disk_mb=32)
    assert "No space left" in sandbox.exec("head -c 64M /dev/zero > /tmp/big").stderr
    with refused("disk_full"):
        sandbox.files.write("more", bytes(1 << 20))
    sandbox.pause(tier="disk")
    sandbox.resume()
    sandbox.stop()
    sandbox.start()
    assert out(sandbox, "rm /tmp/big; echo room > f; cat f") == "room"


def test_forking_stops_at_the_cap(new_home):
    new_home(TORPOR_MAX_PROCESSES="40")
    sandbox = Sandbox.create()
    assert out(sandbox, "ulimit -u") == "40"
    assert 30 < int(out(sandbox, ["python3", "-c", FORK, "80", "0"])) < 40
    assert out(sandbox, "echo alive", user="root") == "alive"


def test_a_command_of_roots_that_passes_the_cap_is_killed(new_home):
    new_home(TORPOR_MAX_PROCESSES="40")
    sandbox = Sandbox.create()
    bystander = sandbox.spawn("sleep 120")
    done = sandbox.exec(["python3", "-c", FORK, "80", "60"], user="root")
    assert (done.exit_code, done.killed_for, "limit of 40 processes" in done.reason) == (
        137,
        "processes",
        True,
    )
    assert until(lambda: events(sandbox, "process_limit"))[0]["command"] == "python3"
    assert sandbox.exec(f"kill -0 {bystander.pid}").exit_code == 0

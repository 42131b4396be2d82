"""MicroVMs under KVM, as an ordinary user. The emulated host's CPU offers AMD's virtualisation."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from support.emulated import EmulatedHost

pytestmark = [pytest.mark.hosts, pytest.mark.slow, pytest.mark.timeout(7200)]

ROOT = Path(__file__).parents[2]
SETTINGS = 'pool_size = 0\nautosave = "off"\nmicrovm_boot_time = "4m"\n'
PYTEST = (
    "pytest",
    "_pytest",
    "py",
    "pluggy",
    "iniconfig",
    "packaging",
    "pygments",
    "pytest_asyncio",
    "pytest_timeout",
)
WATCHER = """
import os, sys, time
for _ in sys.stdin:
    print(time.time(), os.urandom(16).hex(), os.uname().nodename, flush=True)
"""
FORKS = f"""
box = Sandbox.create(runtime="microvm", memory_mb=256, disk_mb=256)
_, who = start_counter(box)
box.spawn(["python3", "-c", {WATCHER!r}], name="watcher")
box.pause("disk")
time.sleep(10)

def look(each):
    watcher, before = each.process("watcher"), time.time()
    watcher.write("\\n", close=True)
    clock, drawn, name = watcher.wait(600).stdout.split()
    return before - 1 < float(clock) < time.time() + 1, name == each.id, add(each, 1) == (1, who), drawn

seen = [look(each) for each in (*box.fork(2), box.resume() and box)]
"""
CHANGES = """
box = Sandbox.create(runtime="microvm", memory_mb=512, disk_mb=256)
fill = "head -c 32M /dev/urandom | tee large > /dev/shm/large"
poke = "for to in large /dev/shm/large; do dd if=/dev/urandom of=$to bs=1M count=1 conv=notrunc; done"

def sums(each):
    return each.exec("md5sum large /dev/shm/large", check=True).stdout

box.exec(fill, check=True)
first = box.checkpoint()
box.pause("disk")
box.resume()
box.exec(poke, check=True)
later, saved = box.checkpoint(), sums(box)
box.exec(poke, check=True)
changed = sums(box)
box.rollback(later)
found = [changed != saved, sums(box) == saved, sums(box.fork()[0]) == saved]
"""


def load_kvm(host):
    host.run("modprobe kvm_amd && udevadm settle && chgrp kvm /dev/kvm && chmod 660 /dev/kvm", root=True)


def test_a_guest_boots_saves_and_restores():
    with EmulatedHost(python_only=True, microvm=True, settings=SETTINGS) as host:
        load_kvm(host)
        report = json.loads(host.run("torpor doctor --runtime microvm --json", timeout=1800).stdout)
    checks = {check["name"]: check["detail"] for check in report["checks"]}
    assert checks["accelerator"].startswith("KVM") and "restored" in checks["microvm guest"]


@pytest.fixture(scope="module")
def host():
    files = {"tests": ROOT / "tests", "pyproject.toml": ROOT / "pyproject.toml"}
    for name in PYTEST:
        spec = importlib.util.find_spec(name)
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        files[f"pytest/{source.name}"] = source
    (metadata,) = files["pytest/pytest_asyncio"].parent.glob("pytest_asyncio-*.dist-info")
    files[f"pytest/{metadata.name}"] = metadata
    with EmulatedHost(memory_mb=4096, microvm=True, settings=SETTINGS, files=files) as host:
        load_kvm(host)
        yield host


def test_the_contract_suite(host):
    done = host.run(
        "cd /opt/torpor && TORPOR_TEST_ACCEL=kvm PYTHONPATH=pytest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "
        "python3 -m pytest -q --noconftest --tb=short --durations=0 "
        "-p pytest_asyncio.plugin -p pytest_timeout -p no:cacheprovider "
        "tests/runtime/test_contract.py -k microvm",
        check=False,
        timeout=7000,
    )
    print(done.stdout[-8000:])
    assert done.returncode == 0 and int(re.search(r"(\d+) passed", done.stdout)[1]) >= 15


def test_forks_go_on_with_the_right_time_and_their_own_randomness(host):
    seen, warning = host.evaluate("[seen, box.info().warning]", FORKS, timeout=3000)
    assert [each[:3] for each in seen] == [[True] * 3] * 3
    assert len({each[3] for each in seen}) == 3 and warning is None


def test_a_later_checkpoint_holds_what_changed(host):
    found, first, later = host.evaluate(
        "[found, first.added_bytes, later.added_bytes]", CHANGES, timeout=3000
    )
    print(f"the first checkpoint added {first} bytes, and a later one {later}")
    assert found == [True] * 3 and later < first / 5

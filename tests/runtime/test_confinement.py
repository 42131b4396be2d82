"""What gVisor's own processes are on the host, and so what code that escaped its kernel would be."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import out
from support.homes import descendants
from support.ordinary import UID, OrdinaryHome
from support.waiting import refused

from torpor import Sandbox, Volume
from torpor.runtime import id_maps

pytestmark = pytest.mark.slow

# Becomes a daemon that has inherited a seccomp listener, as all do under WSL's mirrored networking.
_UNDER_A_LISTENER = """
import os, sys
from torpor.runtime import seccomp
import ctypes, struct
code = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))  # allow every call
libc, program = ctypes.CDLL(None), struct.pack("HP", 1, ctypes.addressof(code))
assert libc.syscall(seccomp._NUMBERS["seccomp"], 1, 8, program) >= 0 and seccomp.listener_is_taken()
from torpor import config
from torpor.sdk import local
local.ensure_daemon(config.home())
print(flush=True)
sys.stdin.read()  # the listener lasts as long as this process
"""


def gvisor_processes(home, sandbox):
    """Its kernel, its gofer and the processes that run the guest's code."""
    found = {}
    for pid in descendants(home.keepers()[sandbox.info().instance_id]):
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-"):
            found |= {pid: None, **descendants(pid)}
    assert len(found) > 2
    return [Path(f"/proc/{pid}") for pid in found]


def field(process, name):
    lines = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return set(lines[name].split())


def check_confined(home, uid):
    sandbox = Sandbox.create(volumes={"/data": Volume.create("confined")})
    out(sandbox, "echo 1 > /data/users; sudo touch /data/roots")
    sandbox.pause("disk")
    sandbox.resume()
    for process in gvisor_processes(home, sandbox):
        assert field(process, "Uid") == field(process, "Gid") == {str(uid)} and not field(process, "Groups")
        assert os.readlink(process / "ns/user") != os.readlink("/proc/self/ns/user")
        assert not (process / "root" / home.path.relative_to("/")).exists()
    return {path.name: path.stat().st_uid for path in home.path.glob("volumes/*/*")}


def test_under_a_root_daemon_it_is_a_stranger_and_volumes_keep_real_owners(root, new_home):
    assert check_confined(new_home(), id_maps.FIRST) == {"users": 1000, "roots": 0}


def test_under_an_ordinary_daemon_it_cannot_see_the_home(root, shared_home):
    with OrdinaryHome(like=shared_home) as home:
        assert check_confined(home, UID) == {"users": UID, "roots": UID}


def test_a_volume_that_cannot_be_id_mapped_is_refused(root, new_home):
    home, volume = new_home(), Volume.create("data")
    (folder,) = home.path.glob("volumes/vol*")
    subprocess.run(["mount", "-t", "ramfs", "ramfs", folder], check=True)
    try:
        with refused("volumes_unsupported") as caught:
            Sandbox.create(volumes={"/data": volume})
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
    assert "ordinary user" in str(caught.value) and not home.keepers()


def test_a_guest_runs_under_another_programs_seccomp_listener(root, new_home):
    home = new_home()
    argv, pipes = (
        [sys.executable, "-c", _UNDER_A_LISTENER],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(argv, **pipes) as starter:
        assert starter.stdout.readline() == b"\n"
        sandbox = Sandbox.create()
        sandbox.pause("disk")
        sandbox.resume()
        assert out(sandbox, "echo alive") == "alive"
        # Debian's build boots without the launcher's filter too, so look for that filter.
        keeper, daemon = (
            Path(f"/proc/{home.keepers()[sandbox.info().instance_id]}"),
            Path(f"/proc/{home.pid}"),
        )
        assert int(*field(keeper, "Seccomp_filters")) == int(*field(daemon, "Seccomp_filters")) + 1
        with refused("volumes_unsupported") as caught:
            Sandbox.create(volumes={"/data": Volume.create("data")})
        assert ".wslconfig" in str(caught.value)

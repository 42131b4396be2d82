"""What `EmulatedHost.evaluate` has at hand, inside the machine. The counter's functions are there too."""

import json  # noqa: F401
import subprocess  # noqa: F401
import time
from pathlib import Path

from torpor import Sandbox, Volume, config, wire  # noqa: F401


def eventually(find, seconds=240):
    for _ in range(seconds * 4):
        if found := find():
            return found
        time.sleep(0.25)
    raise TimeoutError


def await_daemon(other_than=None):
    return eventually(lambda: (pid := wire.daemon_pid(config.home())) != other_than and pid)


def group_of(pid):
    return Path("/sys/fs/cgroup", Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/"))


def guest_group(sandbox):
    """The control group that the sandbox's first host process is really in."""
    (keeper,) = config.home().glob(f"instances/*/{sandbox.info().instance_id}/keeper")
    return group_of(keeper.read_text())


def limits_of(sandbox):
    files = (guest_group(sandbox) / name for name in ("cpu.max", "memory.max", "memory.swap.max"))
    return {file.name: file.read_text().split()[0] for file in files if file.exists()}

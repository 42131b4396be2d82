"""Queries and requests to systemd. All of these block.

Where it is absent or silent, the answer to each query is no.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from torpor.daemon import systemd_unit

INFINITY = 2**64 - 1

_SPANS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
_BOOTED = Path("/run/systemd/system")
_ANSWER_SECONDS, _SCOPE_SECONDS = 5, 25


def is_booted() -> bool:
    return _BOOTED.is_dir()


def start_scope(name: str, pid: int, properties: Mapping[str, int | str]) -> None:
    """Have this user's manager move a process into a new delegated scope."""
    own = {"Description": "Torpor's sandboxes", "CollectMode": "inactive-or-failed"}
    chosen: dict[str, int | str] = {**own, "TasksMax": INFINITY, **properties}
    listed = _listed(chosen, ["PIDs", "au", "1", str(pid)], ["Delegate", "b", "true"])
    _call_manager("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", *listed, "0")
    deadline = time.monotonic() + _SCOPE_SECONDS
    while f"/{name}\n".encode() not in Path(f"/proc/{pid}/cgroup").read_bytes():
        if time.monotonic() > deadline:
            raise OSError(f"{name} did not start")
        time.sleep(0.005)


def set_properties(unit: str, properties: Mapping[str, int | str]) -> None:
    """Change a unit of this user's manager until the next boot."""
    _call_manager("SetUnitProperties", "sba(sv)", unit, "true", *_listed(properties))


def _listed(properties: Mapping[str, int | str], *more: list[str]) -> list[str]:
    """Properties as busctl takes them: their number, and then each one's name, type and value."""
    rows = [[key, "t" if isinstance(value, int) else "s", str(value)] for key, value in properties.items()]
    return [str(len(rows) + len(more)), *(word for row in (*rows, *more) for word in row)]


def _call_manager(*call: str) -> None:
    manager = "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"
    bus = "--user" if os.geteuid() else "--system"
    command = ["busctl", bus, f"--timeout={_SCOPE_SECONDS}", "call", *manager, *call]
    # Not the caller's bus, which under su or cron is another user's or none.
    env = {"PATH": os.environ.get("PATH", os.defpath), "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env)
    if done.returncode:
        raise OSError(done.stderr.strip())


def stop_seconds(unit: str, *, user: bool) -> float:
    """How long systemd waits for a unit to stop. It is 0 if that is not known."""
    limit = _systemctl(
        "--user" if user else "--system", "show", "--value", "--property=TimeoutStopUSec", unit
    )
    spans = re.findall(r"([\d.]+)(d|h|min|s)\b", limit)
    return INFINITY if limit == "infinity" else sum(float(count) * _SPANS[each] for count, each in spans)


def user_lingers() -> bool:
    """Whether this user's manager, with its scopes, goes on after the last logout."""
    return _output("loginctl", "show-user", "--value", "--property=Linger", str(os.geteuid())) == "yes"


def host_is_stopping() -> bool:
    return _systemctl("is-system-running") == "stopping"


def service_is_restarting() -> bool:
    """Whether this process is the user service, and a restart of it is under way."""
    if f"/{systemd_unit.NAME}".encode() not in Path("/proc/self/cgroup").read_bytes():
        return False
    return "restart" in _systemctl("--user", "--no-legend", "list-jobs", systemd_unit.NAME).split()


def short_stop_limit() -> str | None:
    """How long a shutdown waits for all of this user's services, if that is less than a minute."""
    limit = _systemctl("show", "--value", "--property=TimeoutStopUSec", f"user@{os.geteuid()}.service")
    return limit if re.fullmatch(r"[\d.]+m?s", limit) else None


def _systemctl(*arguments: str) -> str:
    return _output("systemctl", *arguments)


def _output(*command: str) -> str:
    if is_booted():
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
            return done.stdout.strip()
    return ""

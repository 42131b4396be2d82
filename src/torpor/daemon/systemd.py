"""Queries to systemd about a shutdown.

Where it is absent or silent, each answer is no. All of these block.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path

from torpor.daemon import systemd_unit

_BOOTED = Path("/run/systemd/system")
_ANSWER_SECONDS = 5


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
    if _BOOTED.is_dir():
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["systemctl", *arguments]
            done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
            return done.stdout.strip()
    return ""

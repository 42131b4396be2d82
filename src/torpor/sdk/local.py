"""Finding, starting and stopping the daemon of this machine."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from torpor import config, errors, wire
from torpor.errors import SetupError, UnavailableError

_STOPPING_SECONDS = 120
_IN_BACKGROUND = ("-m", "torpor.daemon")


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        mac = "install Lima (`brew install lima && limactl start`) and run Torpor inside it"
        windows = "install WSL 2 (`wsl --install`) and run Torpor inside it"
        how = {"darwin": mac, "win32": windows}.get(sys.platform, "use Lima or WSL 2")
        raise SetupError(
            f"sandboxes need a Linux host: {how}, or set TORPOR_URL and TORPOR_API_KEY to use a Linux server",
            code="linux_needed",
        )


@contextlib.contextmanager
def turn_to_start(home: Path) -> Iterator[None]:
    """Hold the lock that keeps others from starting a daemon in the home."""
    import fcntl  # absent on Windows, where this module must still import

    with contextlib.suppress(OSError):
        # As after `sudo -E`: it would leave files and guests that their owner could not touch.
        if (owner := (home / wire.LOCK).stat().st_uid) != os.geteuid():
            message = f"{home} belongs to the user with uid {owner}; run as them, or set TORPOR_HOME"
            raise SetupError(message, code="home_unusable")
    with (config.ensure_home(home) / "start.lock").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield


def started_by_a_client(home: Path) -> bool:
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{wire.daemon_pid(home)}/cmdline").read_text(errors="replace").split("\0")
        return tuple(words[1:3]) == _IN_BACKGROUND
    return False


def ensure_daemon(home: Path) -> None:
    """Start a daemon in `home` unless one answers there. Of many callers at once, one starts it."""
    if wire.daemon_pid(home):
        return
    with turn_to_start(home):
        if wire.daemon_pid(home):
            return
        env = config.with_absolute_paths(os.environ)
        env |= {"TORPOR_HOME": str(home), "TORPOR_CACHE": str(config.cache())}
        started = subprocess.run(
            [sys.executable, *_IN_BACKGROUND],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=env,
        )
    if not started.stdout:
        why = (
            started.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            or f"see {home / 'daemon.log'}"
        )
        raise UnavailableError(f"the daemon ended as it started: {why}", code="daemon_failed")
    if (outcome := json.loads(started.stdout)) and outcome["code"] != "daemon_running":
        raise errors.from_json(outcome)


def stop_daemon(home: Path) -> int | None:
    """End the home's daemon, leaving its guests, and wait for it. Returns its pid, or None if none ran."""
    if (pid := wire.daemon_pid(home)) is None:
        return None
    if pid < 0:
        raise SetupError(
            "the daemon runs in another PID namespace; stop it from there", code="daemon_elsewhere"
        )
    try:
        process = os.pidfd_open(pid)
    except ProcessLookupError:
        return pid
    try:
        signal.pidfd_send_signal(process, signal.SIGINT)  # SIGTERM would also put its sandboxes to sleep
        ending = select.poll()
        ending.register(process)
        if not ending.poll(_STOPPING_SECONDS * 1000):
            raise UnavailableError(
                f"the daemon, pid {pid}, is still stopping; wait or kill it", code="daemon_busy"
            )
    finally:
        os.close(process)
    return pid

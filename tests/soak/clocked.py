"""A real daemon on a clock that stands still until its owner moves it."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from support.waiting import until

from torpor.core.clock import Clock

_LOOK_SECONDS = 0.05


class FileClock(Clock):
    def __init__(self, path):
        self._path = path
        self.boot_id = str(self._read()["booted"])

    def _read(self):
        return json.loads(self._path.read_text())

    def now(self):
        return self._read()["now"]

    def steady(self):
        times = self._read()
        return times["now"] - times["booted"]

    async def wait(self, event, until):
        while not event.is_set() and self.now() < until:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), _LOOK_SECONDS)


class ClockedDaemon:
    """The daemon of a home, and the hand that moves its clock. Whole seconds keep every sum exact."""

    def __init__(self, home):
        self._home, self._path = home, home.root / "clock.json"
        self.now = float(int(time.time()))
        self._booted = self.now - 1

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def advance(self, seconds):
        self.now += seconds
        (staged := self._path.with_suffix(".new")).write_text(
            json.dumps({"now": self.now, "booted": self._booted})
        )
        staged.replace(self._path)

    def be_down(self, seconds, *, reboot):
        """Kill the daemon, and start another this much later. A reboot also begins the steady clock anew."""
        self.__exit__()
        self.advance(seconds)
        if reboot:
            self._home.wipe_processes()
            self._booted = self.now - 1
        self._start()

    def _start(self):
        self.advance(0)
        command = [sys.executable, "-m", __name__, self._path]
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=subprocess.DEVNULL)
        until(lambda: self._home.pid == self._process.pid or self._process.poll() is not None, 120)
        assert self._process.poll() is None, "the daemon ended as it started"


if __name__ == "__main__":
    from torpor.daemon.server import run

    with mock.patch("torpor.core.lifecycle.startup.Clock", lambda: FileClock(Path(sys.argv[1]))):
        run(in_background=True)

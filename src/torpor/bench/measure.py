"""The harness of the bench suites: a private daemon, a timer and the row of results."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torpor import Sandbox, config, wire
from torpor.sdk.client import connect
from torpor.sdk.local import stop_daemon
from torpor.sdk.transport import finish

_POOL_SECONDS = 60
# Holds half random bytes and half text, and says when it has them.
_HOLDER = """
import os, sys
half = int(sys.argv[1]) << 19
kept = [os.urandom(1 << 19) for _ in range(half >> 19)]
text = b"".join(b"line %08d of part NNNNNNNN, plain text\\n" % i for i in range(13200))[: 1 << 19]
kept += [text.replace(b"NNNNNNNN", b"%08d" % n) for n in range(half >> 19)]
print("ready", flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Row:
    """One measure. Its target is met if the median is at most `limit`, or with `at_least` at least that.

    A row with no samples could not be measured here, and its `target` says what is missing.
    """

    name: str
    samples: Sequence[float]
    unit: str = "ms"
    baseline: float | None = None  # what the bare tool took for the same work, in the same unit
    target: str = ""  # in words
    limit: float | None = None
    at_least: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        return sorted(self.samples)[math.ceil(0.95 * len(self.samples)) - 1]

    @property
    def ratio(self) -> float | None:
        return self.median / self.baseline if self.baseline else None

    @property
    def met(self) -> bool | None:
        if self.limit is None or not self.samples:
            return None
        return self.median >= self.limit if self.at_least else self.median <= self.limit


def timed(work: Callable[[], object]) -> float:
    """Run `work`, and return the milliseconds that it took."""
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


class Bench:
    """A private home for measuring.

    The SDK talks to its daemon, and `scratch` is a folder on the same disk.
    """

    def __init__(self, folder: Path, rounds: int, quick: bool) -> None:
        self.home, self.scratch = folder / "home", folder / "scratch"
        self.rounds = rounds
        self.quick = quick  # small sizes only: enough to see that a suite works
        self.scratch.mkdir()

    def request(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        return finish(connect(blocking=True).json(method, path, body, **options))

    def wait_for_pool(self) -> None:
        """Wait until the pool is full, so that filling it takes no CPU from what is timed."""
        deadline = time.monotonic() + _POOL_SECONDS
        while self.request("GET", "/daemon")["pool"]["filling"] and time.monotonic() < deadline:
            time.sleep(0.1)

    def holding(self, mebibytes: int, **options: Any) -> Sandbox:
        """A sandbox with a process that holds this much memory."""
        sandbox = Sandbox.create(**{"memory_mb": max(1024, 2 * mebibytes), **options})
        if mebibytes:
            next(sandbox.spawn(holder(mebibytes), name="holder").output())
        return sandbox

    def daemon_memory(self, field: str = "VmRSS") -> float:
        """A memory figure of the daemon, in MiB."""
        status = Path(f"/proc/{wire.daemon_pid(self.home)}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def restarts(self) -> list[float]:
        """Stop the daemon a few times, and time the call that starts it again, in ms."""
        samples = []
        for _ in range(min(3, self.rounds)):
            stop_daemon(self.home)
            samples.append(timed(lambda: self.request("GET", "/daemon")))
        return samples

    def clear(self) -> None:
        for sandbox in Sandbox.list():
            sandbox.terminate()

    def selected(self) -> contextlib.AbstractContextManager[None]:
        """Point the SDK at this home's daemon inside the block."""
        return _environment({"TORPOR_HOME": str(self.home)})

    @contextlib.contextmanager
    def another(self) -> Iterator[Bench]:
        """A second home and daemon, which the SDK talks to only inside `selected`."""
        other = Bench(Path(tempfile.mkdtemp(dir=self.scratch)), self.rounds, self.quick)
        try:
            yield other
        finally:
            with other.selected():
                other.close()

    def close(self) -> None:
        """End the guests and delete the home.

        Resting sandboxes go with it, which is far quicker for thousands.
        """
        try:
            stop_daemon(self.home)  # an interrupted call may still be making a sandbox
            after: int | None = 0
            while after is not None:
                page = self.request("GET", "/sandboxes", params={"after": after})
                for found in filter(lambda each: each["instance_id"], page["items"]):
                    self.request("DELETE", f"/sandboxes/{found['id']}")
                after = page["next"]
        finally:
            stop_daemon(self.home)
            shutil.rmtree(self.home.parent, ignore_errors=True)

    @contextlib.contextmanager
    def settings(self, **values: str) -> Iterator[None]:
        """A daemon with these variables, such as `TORPOR_POOL_SIZE`, for the length of the block."""
        stop_daemon(self.home)
        with _environment(values):
            try:
                yield
            finally:
                stop_daemon(self.home)


def holder(mebibytes: int) -> list[str]:
    return ["python3", "-c", _HOLDER, str(mebibytes)]


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def open_bench(rounds: int, quick: bool) -> Iterator[Bench]:
    """Open a bench inside the real home, to be on its disk. It uses no configured server or bucket."""
    folder = Path(tempfile.mkdtemp(prefix="bench-", dir=config.ensure_home(config.home())))
    bench = Bench(folder, rounds, quick)
    own = {
        "TORPOR_HOME": str(bench.home),
        "TORPOR_CACHE": str(config.cache()),
        "XDG_CONFIG_HOME": str(folder),
        **config.runsc_variables(),
        "TORPOR_RATE_LIMIT": "off",  # some suites call with a key, as fast as they can
    }
    with _environment(own):
        for name in [name for name in os.environ if name.startswith("TORPOR_") and name not in own]:
            if name != "TORPOR_MICROVM_ACCEL":
                del os.environ[name]
        try:
            yield bench
        finally:
            bench.close()

"""What background saves cost a guest that has been worked in, beside one whose daemon has them turned off."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean

from torpor import Sandbox, TorporError, wire
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites import workloads
from torpor.runtime.process_stats import cpu_seconds
from torpor.units import MIB

_SAVE_SECONDS = 120
_FILL = """
import os, sys
for folder in range(int(sys.argv[1])):
    os.makedirs(path := f"project/{folder // 50}/{folder}")
    for name in range(10):
        with open(f"{path}/{name}", "wb") as file:
            file.write(os.urandom(1500).hex().encode())
"""
# Until it gets a line: a clock, and perhaps a database under load. It prints the longest gap between ticks.
_TICKER = """
import os, select, sqlite3, sys, time
if sys.argv[1:] and not (writer := os.fork()):
    database = sqlite3.connect("load.db")
    database.execute("create table if not exists rows (id integer primary key, filler)")
    for n in range(1 << 30):
        with database:
            database.execute("replace into rows values (?, randomblob(4000))", (n * 7919 % 25000,))
longest, last = 0, time.monotonic()
while not select.select([0], [], [], 0.005)[0]:
    longest, last = max(longest, (now := time.monotonic()) - last), now
if sys.argv[1:]:
    os.kill(writer, 9)
print(1000 * longest)
"""


@dataclass
class _Side:
    bench: Bench
    sandbox: Sandbox

    def run(self, command: str | list[str]) -> None:
        self.sandbox.exec(command, check=True)

    def cpu_seconds(self) -> float:
        """The CPU time of the daemon and the guest together."""
        guest = self.sandbox.usage().cpu_seconds
        return guest + (cpu_seconds(wire.daemon_pid(self.bench.home) or 0) or 0)

    def stored(self) -> dict[tuple[int, int], int]:
        """The size of each saved file, by its inode and time."""
        time.sleep(0.5)  # for a superseded save to go
        found = (path.stat() for path in (self.bench.home / "checkpoints").glob("*/*"))
        return {(each.st_ino, each.st_mtime_ns): each.st_size for each in found}

    def written_since(self, before: dict[tuple[int, int], int]) -> float:
        """The MiB of saved files that are new since `before`."""
        return sum(size for key, size in self.stored().items() if key not in before) / MIB

    def await_save(self) -> float:
        """Seconds until the files are saved as they are now."""
        began = time.time()
        while (self.sandbox.info().files_saved_at or 0) < began:
            if time.time() > began + _SAVE_SECONDS:
                raise TorporError(f"the files were not saved: {self.sandbox.last_info.warning}")
            time.sleep(0.1)
        return time.time() - began

    @contextlib.contextmanager
    def ticking(self, gaps: list[float], *load: str) -> Iterator[None]:
        ticker = self.sandbox.spawn(["python3", "-c", _TICKER, *load])
        yield
        ticker.write("\n")
        gaps.append(float(ticker.wait().stdout))


def run(bench: Bench) -> Iterator[Row]:
    folders, mebibytes = (30, 2) if bench.quick else (3000, 250)
    workloads.lay_out(material := bench.scratch / "material", bench.quick)
    head = f"head -c {mebibytes}M"
    fills: dict[str, str | list[str]] = {
        f"{10 * folders:,} new files": ["python3", "-c", _FILL, str(folders)],
        f"{2 * mebibytes} MiB": f"{head} /dev/urandom > a; seq 999999999 | {head} > b",
    }
    with (
        bench.another() as other,
        other.selected(),
        other.settings(TORPOR_AUTOSAVE="off", TORPOR_POOL_SIZE="0"),
    ):
        off = _Side(other, Sandbox.create())
        for fill in fills.values():
            off.run(fill)
        with bench.selected(), bench.settings(TORPOR_AUTOSAVE="60s"):
            on = _Side(bench, Sandbox.create())
            for side in (off, on):
                side.sandbox.files.upload(material / "tests", "tests")
            bench.wait_for_pool()
            for name, fill in fills.items():
                on.run(fill)
                yield Row(f"saved after {name}", [on.await_save()], "s", target="10 s", limit=10)
            yield from _small_changes(on, off)
            yield from _idle(on, off)
            yield _test_runs(on, off)
            yield from _under_load(on, off)


def _small_changes(on: _Side, off: _Side) -> Iterator[Row]:
    change = "head -c 512K /dev/urandom | dd of=a bs=64K seek=9 conv=notrunc iflag=fullblock"
    change += "; head -c 512K /dev/urandom > project/0/0/0"
    delays, written, gaps, noise = [], [], list[float](), list[float]()
    for _ in range(on.bench.rounds):
        before = on.stored()
        with on.ticking(gaps), off.ticking(noise):
            on.run(change)
            delays.append(on.await_save())
        written.append(on.written_since(before))
    yield Row("saved after a change of 1 MiB", delays, "s", target="10 s", limit=10)
    yield Row("written for that change", written, "MiB", 1, "1.1 x the change", 1.1)
    yield Row("longest stall in that save", [max(gaps)], baseline=max(noise), target="100 ms", limit=100)


def _idle(on: _Side, off: _Side) -> Iterator[Row]:
    seconds, before = 2 if on.bench.quick else 60, on.stored()
    began = [side.cpu_seconds() for side in (on, off)]
    time.sleep(seconds)
    used, bare = (
        100 * (side.cpu_seconds() - at) / seconds for side, at in zip((on, off), began, strict=True)
    )
    yield Row("written while nothing changes", [on.written_since(before)], "MiB", target="none", limit=0)
    yield Row("CPU while nothing changes", [used], "%", bare, "0.5% of a core more", bare + 0.5)


def _test_runs(on: _Side, off: _Side) -> Row:
    """Time a test run with and without saves, in turns long enough to hold one.

    Few runs meet a save, so use the mean.
    """
    times: dict[str, list[float]] = {on.sandbox.id: [], off.sandbox.id: []}
    job = f"rm -rf out; {workloads.TEST_RUN}"
    for _ in range(on.bench.rounds):
        for side in (off, on):
            end = time.monotonic() + (0.1 if on.bench.quick else 35)
            while time.monotonic() < end:
                times[side.sandbox.id].append(timed(functools.partial(side.run, job)))
        on.await_save()
    with_saves, bare = (mean(each) for each in times.values())
    return Row(
        "a test run, mean", [with_saves], baseline=bare, target="1.05 x with no saves", limit=1.05 * bare
    )


def _under_load(on: _Side, off: _Side) -> Iterator[Row]:
    gaps, noise, ages = list[float](), list[float](), []
    with on.ticking(gaps, "load"), off.ticking(noise):
        time.sleep(1)
        on.await_save()
        for _ in range(1 if on.bench.quick else on.bench.rounds):
            former = on.sandbox.info().files_saved_at or 0
            on.await_save()
            ages.append(time.time() - former)
    yield Row("age of the saved files, SQLite under load", [max(ages)], "s", target="60 s", limit=60)
    yield Row("longest stall, SQLite under load", gaps, baseline=max(noise), target="1 s", limit=1000)

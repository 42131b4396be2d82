"""A large file up and down, beside `cat` through `runsc exec`."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torpor import Sandbox, wire
from torpor.bench.bare_runsc import open_bare
from torpor.bench.measure import Bench, Row, timed
from torpor.units import MIB

# In a process of its own, so that its peak memory is the transfer's. It prints seconds and KiB of growth.
_CLIENT = """
import sys, time, torpor
def memory(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0])
sandbox, way, source, target = sys.argv[1:]
files = torpor.Sandbox.get(sandbox).files
before, began = memory("VmRSS:"), time.perf_counter()
getattr(files, way)(source, target)
print(time.perf_counter() - began, memory("VmHWM:") - before)
"""


def _bare_speeds(bench: Bench, source: Path, copy: Path, rounds: int) -> dict[str, float]:
    def speed(work: Callable[[], object]) -> float:
        return source.stat().st_size / MIB / min(timed(work) for _ in range(rounds)) * 1000

    with open_bare(bench.scratch / "bare") as bare:
        guest = bare.start()

        def up() -> None:
            with source.open("rb") as file:
                bare.run(guest.exec_argv("sh", "-c", "rm -f /big; cat > /big"), stdin=file.fileno())

        def down() -> None:
            copy.unlink(missing_ok=True)
            with copy.open("wb") as file:
                bare.run(guest.exec_argv("cat", "/big"), stdout=file.fileno())

        return {"upload": speed(up), "download": speed(down)}


def run(bench: Bench) -> Iterator[Row]:
    size, rounds = (128, 1) if bench.quick else (1024, min(bench.rounds, 3))
    source, copy = bench.scratch / "source", bench.scratch / "copy"
    with source.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size))
    baselines = _bare_speeds(bench, source, copy, rounds)
    with Sandbox.create() as sandbox:
        bench.wait_for_pool()
        Path(f"/proc/{wire.daemon_pid(bench.home)}/clear_refs").write_text("5")  # forgets its peak
        before, growths = bench.daemon_memory(), []
        for way, ends in (("upload", [source, "big"]), ("download", ["big", copy])):
            speeds = []
            for _ in range(rounds):
                copy.unlink(missing_ok=True)
                if way == "upload":
                    sandbox.files.remove("big", missing_ok=True)
                argv = [sys.executable, "-c", _CLIENT, sandbox.id, way, *map(str, ends)]
                seconds, growth = map(float, subprocess.check_output(argv).split())
                speeds.append(size / seconds)
                growths.append(growth / 1024)
            cat = baselines[way]
            yield Row(
                f"{way} {size} MiB", speeds, "MiB/s", cat, "half of cat or more", cat / 2, at_least=True
            )
        for who, grown in (("client", max(growths)), ("daemon", bench.daemon_memory("VmHWM") - before)):
            yield Row(f"{who}'s growth in a transfer", [grown], "MiB", target="under 100 MiB", limit=100)
    source.unlink()
    copy.unlink()

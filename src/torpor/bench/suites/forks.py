"""Forks, until each has answered, beside a bare checkpoint and as many bare restores in turn."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox
from torpor.bench.bare_runsc import BareRunsc, open_bare
from torpor.bench.measure import Bench, Row, holder, timed
from torpor.bench.suites.lifecycle import against, reply

_SETTLING_SECONDS = 2


def run(bench: Bench) -> Iterator[Row]:
    with open_bare(bench.scratch / "bare") as bare:
        for count, mebibytes in ((3, 0),) if bench.quick else ((10, 0), (10, 256), (100, 0)):
            yield from _forks(bench, bare, count, mebibytes)
    shutil.rmtree(bench.scratch / "bare")


def _forks(bench: Bench, bare: BareRunsc, count: int, mebibytes: int) -> Iterator[Row]:
    source, times, sizes, saves, restores = bench.holding(mebibytes), [], [], [], []
    for _ in range(min(bench.rounds, 3 if count <= 10 else 1)):
        bench.wait_for_pool()
        save, restore = _bare_clones(bare, bench.scratch / "checkpoint", count, mebibytes)
        saves.append(save)
        restores.append(restore)
        before = _host_memory(bench)
        times.append(timed(lambda: list(map(reply, source.fork(count)))))
        sizes.append((_host_memory(bench) - before) / count)
        for fork in set(Sandbox.list()) - {source}:
            fork.terminate()
    name = f"fork x {count}, {mebibytes} MiB"
    if count <= 10:
        yield against(name, times, median(saves) + median(restores), 0.8, "(save + as many restores)")
    else:
        yield against(name, times, median(restores), 0.8, "as many restores")
        yield Row(f"memory of each of {count} forks", sizes, "MiB", target="under 30 MiB", limit=30)
    bench.clear()


def _bare_clones(bare: BareRunsc, folder: Path, count: int, mebibytes: int) -> tuple[float, float]:
    """Time a bare save and `count` restores.

    The clones stay alive, as forks do: freed memory is quicker to reuse.
    """
    source = bare.start()
    source.ask(holder(mebibytes) if mebibytes else None)
    save = sum(source.durable_checkpoint(folder))
    restores = timed(lambda: [bare.start(folder) for _ in range(count)])
    bare.clear()
    shutil.rmtree(folder)
    return save, restores


def _host_memory(bench: Bench) -> float:
    """MiB that programs and the kernel hold on the whole host, without caches."""
    bench.wait_for_pool()
    time.sleep(_SETTLING_SECONDS)
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    held = "AnonPages:", "Shmem:", "KernelStack:", "PageTables:", "SUnreclaim:", "Percpu:"
    return sum(int(words[1]) for words in lines if words[0] in held) / 1024

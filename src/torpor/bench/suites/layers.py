"""Stop and start of the worked-in guest, whose files become a layer, and many sandboxes from that."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from statistics import median

from torpor import Sandbox
from torpor.bench import worked_in
from torpor.bench.bare_runsc import open_bare
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites.lifecycle import against, reply
from torpor.units import MIB

_CHANGE = f"dd if=/dev/urandom of={worked_in.FOLDER}/large0 bs=1M count=1 conv=notrunc"


def run(bench: Bench) -> Iterator[Row]:
    with open_bare(bench.scratch / "bare") as bare:
        boot = median([timed(bare.start) for _ in range(bench.rounds)])
    shutil.rmtree(bench.scratch / "bare")
    empty = [
        median(each)
        for each in zip(*(_cycle(bench, Sandbox.create()) for _ in range(bench.rounds)), strict=True)
    ]
    bench.clear()
    sandbox = worked_in.create(bench)
    stops, added, starts, cycles = [], [], [], []
    for _ in range(bench.rounds + 1):
        stops.append(timed(sandbox.stop))
        added.append(sandbox.checkpoints()[-1].added_bytes)
        os.sync()
        starts.append(timed(lambda: (sandbox.start(), reply(sandbox))))
        cycles.append(_cycle(bench, sandbox))
        sandbox.exec(_CHANGE, check=True)
    yield Row("first stop", stops[:1])
    yield Row("later stop", stops[1:])
    yield Row("first stop, added", [added[0] / MIB], "MiB")
    yield Row("later stop, added", [each / MIB for each in added[1:]], "MiB")
    yield against("start", starts, boot, 2, "cold boot")
    for index, name in enumerate(("pause", "resume from disk")):
        yield against(f"next {name}", [each[index] for each in cycles], empty[index], 1.5, "an empty guest's")
    yield _many(bench, sandbox)
    bench.clear()


def _cycle(bench: Bench, sandbox: Sandbox) -> tuple[float, float]:
    """Milliseconds for a durable pause, and for a resume from disk."""
    bench.wait_for_pool()
    os.sync()
    pause = timed(sandbox.pause)
    sandbox.pause("disk")
    return pause, timed(lambda: (sandbox.resume(), reply(sandbox)))


def _many(bench: Bench, source: Sandbox) -> Row:
    count, files = 3 if bench.quick else 16, source.checkpoint(memory=False)
    bench.request("DELETE", "/daemon/pool")
    before = worked_in.disk_used(bench, with_guests=True)
    for _ in range(count):
        reply(Sandbox.create(checkpoint=files.id))
    bench.request("DELETE", "/daemon/pool")
    share = 100 * (worked_in.disk_used(bench, with_guests=True) - before) / files.size_bytes
    return Row(
        f"disk added by {count} sandboxes from a checkpoint", [share], "%", target="5% of its size", limit=5
    )

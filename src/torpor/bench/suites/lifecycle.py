"""Create, exec, pause and resume, each timed from the SDK's call to the guest's first reply."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from torpor import Sandbox, wire
from torpor.bench.bare_runsc import BareRunsc, open_bare
from torpor.bench.measure import Bench, Row, holder, timed
from torpor.units import MIB

_IDLE_SECONDS = 20


@dataclass
class _Baselines:
    save: list[float] = field(default_factory=list)  # checkpoint, fsync and hashing
    hashing: list[float] = field(default_factory=list)
    restore: list[float] = field(default_factory=list)


def reply(sandbox: Sandbox) -> object:
    """The smallest call that the guest itself must answer."""
    return sandbox.processes()


def against(
    name: str, samples: list[float], baseline: float, factor: float, of: str, extra: float = 0
) -> Row:
    target = f"{factor} x {of}" + (f" + {extra:.0f} ms" if extra else "")
    return Row(name, samples, baseline=baseline, target=target, limit=factor * baseline + extra)


def run(bench: Bench) -> Iterator[Row]:
    with open_bare(bench.scratch / "bare") as bare:
        yield from _create_and_exec(bench, bare)
        restore_empty = None
        for mebibytes in (0,) if bench.quick else (0, 256, 1024):
            baselines = _bare_cycle(bench, bare, mebibytes)
            restore_empty = restore_empty or median(baselines.restore)
            yield from _rest(bench, mebibytes, baselines, restore_empty)
    shutil.rmtree(bench.scratch / "bare")
    yield from _idle(bench)


def _create_and_exec(bench: Bench, bare: BareRunsc) -> Iterator[Row]:
    Sandbox.create().terminate()
    boots, pooled, unpooled = [], [], []
    for _ in range(bench.rounds):
        bench.wait_for_pool()
        boots.append(timed(bare.start))
        bare.clear()
        pooled.append(timed(lambda: reply(Sandbox.create())))
        bench.clear()
        bench.request("DELETE", "/daemon/pool")
        unpooled.append(timed(lambda: reply(Sandbox.create())))
        bench.clear()
    yield against("create", pooled, median(boots), 0.15, "cold boot")
    yield Row("create, pool empty", unpooled, baseline=median(boots))

    sandbox, argv = Sandbox.create(), bare.start().exec_argv("true")
    bench.wait_for_pool()
    yield Row("the pool's RAM", [bench.request("GET", "/daemon")["pool"]["memory_bytes"] / MIB], "MiB")
    ours = [timed(lambda: sandbox.exec("true")) for _ in range(5 * bench.rounds)]
    theirs = [timed(lambda: subprocess.run(argv, check=True)) for _ in range(5 * bench.rounds)]
    yield against('exec("true")', ours, median(theirs), 1, "runsc exec")
    bare.clear()
    bench.clear()


def _bare_cycle(bench: Bench, bare: BareRunsc, mebibytes: int) -> _Baselines:
    found, folder, guest = _Baselines(), bench.scratch / "checkpoint", bare.start()
    guest.ask(holder(mebibytes) if mebibytes else None)
    for _ in range(bench.rounds):
        written, hashed = guest.durable_checkpoint(folder)
        found.hashing.append(hashed)
        found.save.append(written + hashed)
        bare.clear()
        began = time.perf_counter()
        guest = bare.start(folder)
        found.restore.append((time.perf_counter() - began) * 1000)
        shutil.rmtree(folder)
    bare.clear()
    return found


def _quiet_disk(bench: Bench) -> None:
    """Wait until the superseded checkpoint is deleted, since the baselines wait behind no deletion."""
    for _ in range(500):
        if len(os.listdir(bench.home / "checkpoints")) <= 1:
            break
        time.sleep(0.02)
    os.sync()


def _rest(bench: Bench, mebibytes: int, bare: _Baselines, restore_empty: float) -> Iterator[Row]:
    sandbox, size = bench.holding(mebibytes), f"{mebibytes} MiB"
    pauses, quick_pauses, added, from_disk, unpooled = [], [], [], [], []

    def resume() -> None:
        sandbox.resume()
        reply(sandbox)

    for _ in range(bench.rounds):
        bench.wait_for_pool()
        plain = timed(lambda: reply(sandbox))
        pauses.append(timed(sandbox.pause))
        _quiet_disk(bench)
        added.append(timed(resume) - plain)
        quick_pauses.append(timed(lambda: sandbox.pause(wait=False)))
        sandbox.pause(tier="disk")
        bench.wait_for_pool()
        _quiet_disk(bench)
        from_disk.append(timed(resume))
    for _ in range(min(3, bench.rounds)):
        sandbox.pause(tier="disk")
        bench.request("DELETE", "/daemon/pool")
        unpooled.append(timed(resume))
    save, restore = median(bare.save), median(bare.restore)
    yield against(f"durable pause, {size}", pauses, save, 1.15, "(checkpoint + fsync + hashing)", 30)
    yield Row(f"pause(wait=False), {size}", quick_pauses, target="15 ms", limit=15)
    yield against(f"resume from memory adds, {size}", added, restore_empty, 0.05, "empty restore")
    checked = restore + median(bare.hashing)
    if mebibytes:
        yield against(f"resume from disk, {size}", from_disk, checked, 0.95, "(restore + hashing)")
    else:
        yield against(f"resume from disk, {size}", from_disk, restore, 0.75, "restore")
    yield Row(f"resume from disk, pool empty, {size}", unpooled, baseline=checked)
    if not mebibytes:
        yield _pausing_again(sandbox)
    bench.clear()


def _pausing_again(sandbox: Sandbox) -> Row:
    sandbox.sleep()
    known = {checkpoint.id for checkpoint in sandbox.checkpoints()}
    for tier in ("memory", "memory", "disk", "disk"):
        sandbox.pause(tier)
    new = {checkpoint.id for checkpoint in sandbox.checkpoints()} - known
    return Row("pausing again writes", [len(new)], "checkpoints", target="none", limit=0)


def _idle(bench: Bench) -> Iterator[Row]:
    """A fresh daemon with one sandbox paused to disk, and its pool full."""

    def cpu_seconds() -> float:
        fields = Path(f"/proc/{wire.daemon_pid(bench.home)}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with bench.settings():
        Sandbox.create().pause(tier="disk")
        bench.wait_for_pool()
        seconds, before = 1 if bench.quick else _IDLE_SECONDS, cpu_seconds()
        time.sleep(seconds)
        yield Row(
            "idle daemon, CPU", [100 * (cpu_seconds() - before) / seconds], "%", target="0.5%", limit=0.5
        )
        yield Row("idle daemon, memory", [bench.daemon_memory()], "MiB", target="120 MiB", limit=120)

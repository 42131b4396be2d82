"""Checkpoint, resume, rollback and fork of the worked-in guest, beside bare runsc with the same guest."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from statistics import median

from torpor import Sandbox
from torpor.bench import worked_in
from torpor.bench.bare_runsc import open_bare
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites.lifecycle import against, reply
from torpor.units import MIB

_FORKS = 4


def run(bench: Bench) -> Iterator[Row]:
    save, restore = _bare(bench)
    sandbox = worked_in.create(bench)
    yield from _checkpoints(bench, sandbox, save)
    yield from _resumes(bench, sandbox, save, restore)
    yield from _branches(bench, sandbox, save, restore)
    bench.clear()


def _bare(bench: Bench) -> tuple[float, float]:
    """Milliseconds for a checkpoint with no flush, and for a restore."""
    folder, saves, restores = bench.scratch / "checkpoint", [], []
    with open_bare(bench.scratch / "bare") as bare:
        guest = bare.start()
        guest.ask(worked_in.worker(bench))
        for _ in range(bench.rounds):
            guest.ask(worked_in.CHANGE)
            shutil.rmtree(folder, ignore_errors=True)
            worked_in.level(bench)
            saves.append(guest.checkpoint(folder))
        for _ in range(bench.rounds):
            bare.clear()
            worked_in.level(bench)
            restores.append(timed(lambda: bare.start(folder)))
    shutil.rmtree(folder)
    shutil.rmtree(bench.scratch / "bare")
    return median(saves), median(restores)


def _next_round(bench: Bench, sandbox: Sandbox, guests: int = 1) -> None:
    bench.wait_for_pool()
    worked_in.level(bench, guests)
    worked_in.change(sandbox)


def _checkpoints(bench: Bench, sandbox: Sandbox, save: float) -> Iterator[Row]:
    times, flushed, used = [], [], [worked_in.disk_used(bench)]
    for number in range(3 if bench.quick else 11):
        _next_round(bench, sandbox)
        before = worked_in.written_by_daemon(bench)
        times.append(timed(sandbox.checkpoint))
        flushed.append(worked_in.written_by_daemon(bench) - before)
        used += [worked_in.disk_used(bench)] if not number else []
    later = 100 * (worked_in.disk_used(bench) - used[1]) / (used[1] - used[0])
    shares = [100 * each / flushed[0] for each in flushed[1:]]
    yield Row("first checkpoint", times[:1], baseline=save)
    yield Row("first checkpoint, flushed", [flushed[0] / MIB], "MiB")
    yield Row("later checkpoint, flushed", shares, "%", target="3% of the first", limit=3)
    yield Row(
        f"disk added by {len(shares)} more checkpoints", [later], "%", target="30% of the first", limit=30
    )
    yield against("durable checkpoint", times[1:], save, 1.15, "checkpoint with no flush")
    frozen = [_frozen(bench, sandbox) for _ in range(bench.rounds)]
    yield against("frozen for a checkpoint", frozen, save, 1.05, "checkpoint with no flush")


def _frozen(bench: Bench, sandbox: Sandbox) -> float:
    """Milliseconds for which a program stands still during a checkpoint."""
    _next_round(bench, sandbox)
    next((watcher := sandbox.spawn(worked_in.WATCH)).output())
    sandbox.checkpoint()
    watcher.write("\n")
    return 1000 * float(watcher.wait().stdout.split()[-1])


def _resumes(bench: Bench, sandbox: Sandbox, save: float, restore: float) -> Iterator[Row]:
    pauses, resumes, added = [], [], []
    for _ in range(bench.rounds):
        _next_round(bench, sandbox)
        pauses.append(timed(sandbox.pause))
        sandbox.pause("disk")
        added.append(sandbox.checkpoint().added_bytes)
        worked_in.level(bench)
        resumes.append(timed(lambda: (sandbox.resume(), reply(sandbox))))
    yield against("durable pause", pauses, save, 1.15, "checkpoint with no flush")
    yield against("resume from disk", resumes, restore, 1.0, "restore")
    yield Row("checkpoint of a paused guest, added", added, "bytes", target="none", limit=0)


def _branches(bench: Bench, sandbox: Sandbox, save: float, restore: float) -> Iterator[Row]:
    rollbacks, forks = list[float](), list[float]()
    for _ in range(min(3, bench.rounds)):
        target = sandbox.checkpoint()
        _next_round(bench, sandbox, 2)
        rollbacks.append(timed(lambda: (sandbox.rollback(target), reply(sandbox))))  # noqa: B023
    for _ in range(min(2, bench.rounds)):
        _next_round(bench, sandbox, _FORKS)
        forks.append(timed(lambda: list(map(reply, sandbox.fork(_FORKS)))))
        for fork in set(Sandbox.list()) - {sandbox}:
            fork.terminate()
    yield against("rollback", rollbacks, save + restore, 0.75, "(checkpoint + restore)")
    yield against(f"fork x {_FORKS}", forks, save + _FORKS * restore, 0.7, "(checkpoint + as many restores)")

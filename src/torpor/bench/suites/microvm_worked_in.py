"""Checkpoint, resume, rollback and fork of the worked-in guest in a microVM, beside those of an empty one."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from torpor import Sandbox, TorporError
from torpor.bench import worked_in
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites.lifecycle import against, reply
from torpor.runtime.microvm.machine import MicrovmSettings

_SIZE: dict[str, Any] = {"runtime": "microvm", "memory_mb": 2048}


def run(bench: Bench) -> Iterator[Row]:
    label = "microVM (emulated)" if MicrovmSettings.load().microvm_accel == "tcg" else "microVM"
    with bench.settings(TORPOR_AUTOSAVE="off"):  # in an emulator, its first save alone takes minutes
        try:
            empty = _rounds(bench, Sandbox.create(**_SIZE), lambda sandbox: sandbox.exec("true"))
        except TorporError as error:
            if error.code not in ("kvm_unusable", "unsupported_host"):
                raise
            print(f"microvm_worked_in: not measured: {error}", file=sys.stderr)
            return
        bench.clear()
        sandbox = worked_in.create(bench, **_SIZE)
        yield Row(f"{label}: first checkpoint", [timed(sandbox.checkpoint)])
        worked_in.change(sandbox)
        name, usual = f"{label}: later checkpoint, before any restore", median(empty["later checkpoint"])
        yield against(name, [timed(sandbox.checkpoint)], usual, 1.5, "an empty guest's")
        for name, times in _rounds(bench, sandbox, worked_in.change).items():
            yield against(f"{label}: {name}", times, median(empty[name]), 1.5, "an empty guest's")
        shares = [_added_by_a_fork(bench, sandbox) for _ in range(bench.rounds)]
        yield Row(f"{label}: disk added by a fork", shares, "%", target="2% of its size", limit=2)
        bench.clear()


def _added_by_a_fork(bench: Bench, sandbox: Sandbox) -> float:
    """The disk that a fork adds after a round's changes, in percent of the checkpoint's size."""
    size = sandbox.checkpoint().size_bytes
    worked_in.change(sandbox)
    before = worked_in.disk_used(bench, with_guests=True)
    with sandbox.fork()[0] as fork:
        reply(fork)
        return 100 * (worked_in.disk_used(bench, with_guests=True) - before) / size


def _rounds(bench: Bench, sandbox: Sandbox, change: Callable[[Sandbox], object]) -> dict[str, list[float]]:
    times = defaultdict[str, list[float]](list)

    def measure(name: str, work: Callable[[], object]) -> None:
        bench.wait_for_pool()
        os.sync()
        times[name].append(timed(work))

    for _ in range(bench.rounds):
        sandbox.pause("disk")
        measure("resume", lambda: (sandbox.resume(), reply(sandbox)))
        change(sandbox)
        measure("later checkpoint", sandbox.checkpoint)
        target = sandbox.checkpoints()[-1]
        change(sandbox)
        measure("rollback", lambda: (sandbox.rollback(target), reply(sandbox)))  # noqa: B023
        change(sandbox)
        measure("fork", lambda: reply(sandbox.fork()[0]))
        for fork in set(Sandbox.list()) - {sandbox}:
            fork.terminate()
    return times

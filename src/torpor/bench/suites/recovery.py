"""What the journal adds to an exec, and how long a recovery takes."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox, TorporError
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites import egress

_REPLAYED = 20
_DYING_SECONDS = 30
_EXECS_A_ROUND = 10


def run(bench: Bench) -> Iterator[Row]:
    plain, journalled = Sandbox.create(), Sandbox.create(recover=True)
    bench.wait_for_pool()
    fsyncs, bare, execs = [], [], []
    for _ in range(_EXECS_A_ROUND * bench.rounds):
        fsyncs.append(_fsync(bench.scratch / "flushed"))
        bare.append(timed(lambda: plain.exec("true")))
        execs.append(timed(lambda: journalled.exec("true")))
    limit = median(bare) + 2 * median(fsyncs) + 5
    yield Row(
        "exec, journalled", execs, baseline=median(bare), target="exec + two fsyncs + 5 ms", limit=limit
    )

    yield _with_traffic(bench)

    baselines, recoveries = [], []
    for _ in range(bench.rounds):
        journalled.pause("disk")
        bench.wait_for_pool()
        baseline = timed(journalled.resume)
        baseline += sum(
            timed(functools.partial(journalled.exec, f"echo {n} >> log")) for n in range(_REPLAYED)
        )
        baselines.append(baseline)
        bench.wait_for_pool()
        recoveries.append(timed(lambda: _kill_and_call(bench, journalled)))
    target = "a disk resume + the commands' own time + 1 s"
    name, baseline = f"recovery, {_REPLAYED} commands to replay", median(baselines)
    yield Row(name, recoveries, baseline=baseline, target=target, limit=baseline + 1000)


def _with_traffic(bench: Bench) -> Row:
    with egress.server(bench.scratch) as port:
        post = f"curl -fsS -d x http://host.torpor.internal:{port}/0"
        plain, journalled = (Sandbox.create(recover=each, egress=["127.0.0.1"]) for each in (False, True))
        bench.wait_for_pool()
        baselines, execs = [], []
        for _ in range(bench.rounds):
            baselines.append(timed(lambda: plain.exec(post, check=True)) + timed(plain.checkpoint))
            execs.append(timed(lambda: journalled.exec(post, check=True)))
    plain.terminate()
    journalled.terminate()
    baseline, target = median(baselines), "1.2 x the exec and a checkpoint"
    return Row("exec with unrecorded traffic", execs, baseline=baseline, target=target, limit=1.2 * baseline)


def _fsync(path: Path) -> float:
    with path.open("ab", buffering=0) as file:
        file.write(bytes(4096))
        return timed(lambda: os.fsync(file.fileno()))


def _kill_and_call(bench: Bench, sandbox: Sandbox) -> None:
    with contextlib.closing(sqlite3.connect(bench.home / "records.db")) as records:
        (instance,) = records.execute(
            "SELECT instance_id FROM sandboxes WHERE id = ?", [sandbox.id]
        ).fetchone()
    own = os.fsencode(bench.home / "instances" / sandbox.last_info.runtime / instance)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[-3:-1] == [b"torpor-keeper", own]:
                keeper = os.pidfd_open(int(process.name))
                signal.pidfd_send_signal(keeper, signal.SIGKILL)
                select.select([keeper], [], [], _DYING_SECONDS)
                os.close(keeper)
                sandbox.processes()
                return
    raise TorporError(f"the process of sandbox {sandbox.id} was not found")

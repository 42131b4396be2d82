"""20 running and 2,000 paused sandboxes, beside the same 20 with 200.

The first 200 are forked and paused through the SDK. The rest are copies of those: see `crowd`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox, TorporError, wire
from torpor.bench.measure import Bench, Row, timed
from torpor.sdk.local import stop_daemon

_BATCH = 10
_PAGE = "listing a page"
_PAGES: dict[str, tuple[str, dict[str, object]]] = {
    _PAGE: ("/sandboxes", {}),
    "a page of the paused": ("/sandboxes", {"state": "paused"}),
    "a page by a common label": ("/sandboxes", {"labels": '{"crowd": "yes"}'}),
    "finding by a label": ("/sandboxes", {"labels": '{"number": "7"}'}),
    "listing the running": ("/sandboxes", {"state": "running"}),
    "a page of events": ("/events", {}),
}


def run(bench: Bench) -> Iterator[Row]:
    from torpor.bench.crowd import copy_paused

    running, few, many = (2, 10, 100) if bench.quick else (20, 200, 2000)
    source = Sandbox.create()
    source.files.write("mark", b"kept")
    source.fork(running - 1)
    paused = _fork_and_pause(source, range(2))  # what is set up on first use is not held for each
    with_two = _held(bench)
    paused += _fork_and_pause(source, range(2, few))
    with_few, memory = _held(bench), [bench.daemon_memory("VmHWM")]

    stop_daemon(bench.home)
    fresh_with_few, before = _held(bench), _calls(bench, min(few, 100))
    start_before = median(bench.restarts())
    stop_daemon(bench.home)
    copies = asyncio.run(copy_paused(bench.home, paused, [_labels(number) for number in range(few, many)]))
    with_many, after = _held(bench), _calls(bench, min(few, 100))
    memory.append(bench.daemon_memory("VmHWM"))
    starts = bench.restarts()
    _check(copies[:: len(copies) // 3], running, many)

    size = f"{running} + {many:,}"
    for kind in with_two:
        more = max(with_few[kind] - with_two[kind], 0) + max(with_many[kind] - fresh_with_few[kind], 0)
        yield Row(f"{kind} for {many:,} paused", [more], kind, target="none", limit=0)
    yield Row(f"daemon's peak memory, {size}", [max(memory)], "MiB", target="200 MiB", limit=200)
    yield Row(f"the daemon starts, {size}", starts, baseline=start_before, target="3 s", limit=3000)
    yield Row(f"{_PAGE}, {size}", after[_PAGE], target="100 ms", limit=100)
    for name, samples in after.items():
        baseline, target = median(before[name]), f"1.5 x with {few} paused"
        yield Row(f"{name}, {many:,} paused", samples, baseline=baseline, target=target, limit=1.5 * baseline)


def _labels(number: int) -> dict[str, str]:
    return {"crowd": "yes", "number": str(number)}


def _fork_and_pause(source: Sandbox, numbers: range) -> list[str]:
    made = []
    for start in range(0, len(numbers), _BATCH):
        batch = numbers[start : start + _BATCH]
        for number, fork in zip(batch, source.fork(len(batch)), strict=True):
            fork.update(labels=_labels(number))
            fork.pause(tier="disk")
            made.append(fork.id)
    return made


def _check(copies: list[str], running: int, paused: int) -> None:
    counts = [len(Sandbox.list(state=state)) for state in ("running", "paused")]
    if counts != [running, paused]:
        raise TorporError(f"{counts[0]} sandboxes run and {counts[1]} are paused", code="bench_failed")
    for copy in map(Sandbox.get, copies):
        copy.resume()
        if copy.exec("hostname; cat mark").stdout.split() != [copy.id, "kept"]:
            raise TorporError("a copy did not resume as itself", code="bench_failed", sandbox_id=copy.id)


def _held(bench: Bench) -> dict[str, int]:
    """With the pool empty. Each is the least of several looks, since periodic work comes and goes."""
    bench.settle()
    bench.request("DELETE", "/daemon/pool")
    looks = []
    for _ in range(10):
        time.sleep(0.2)
        tasks = bench.request("GET", "/daemon")["tasks"]
        descriptors = len(os.listdir(f"/proc/{wire.daemon_pid(bench.home)}/fd"))
        looks.append({"processes": _processes(bench.home), "descriptors": descriptors, "timers": tasks})
    return {kind: min(look[kind] for look in looks) for kind in looks[0]}


def _processes(home: Path) -> int:
    """Those that name the home, as every guest's do."""
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += bytes(home) in path.read_bytes()
    return count


def _calls(bench: Bench, page: int) -> dict[str, list[float]]:
    found: dict[str, list[float]] = defaultdict(list)

    def take(name: str, call: Callable[[], object], times: int = 1) -> None:
        found[name] += (timed(call) for _ in range(times))

    Sandbox.create().terminate()  # the pool begins to fill
    for _ in range(bench.rounds):
        bench.settle()
        take("create", functools.partial(Sandbox.create, name="probe"))
        bench.settle()
        probe = Sandbox.get("probe")
        for name, (path, query) in _PAGES.items():
            take(name, functools.partial(bench.request, "GET", path, params=query | {"limit": page}), 5)
        take("finding by name", functools.partial(Sandbox.get, "probe"), 5)
        take("exec", functools.partial(probe.exec, "true"), 5)
        take("one sandbox's usage", probe.usage, 5)
        take("checkpoint", probe.checkpoint)
        take("one sandbox's history", probe.checkpoints, 5)
        take("fork", functools.partial(probe.fork, labels={"probe": "fork"}))
        take("terminate", Sandbox.list(labels={"probe": "fork"})[0].terminate)
        take("pause to disk", functools.partial(probe.pause, tier="disk"))
        bench.settle()
        take("resume from disk", probe.resume)
        probe.terminate()
    return found

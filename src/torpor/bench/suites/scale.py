"""20 running and 2,000 paused sandboxes, beside a second daemon with 20 and 200.

The two take turns at each call, so that a busy moment slows both. The first 100 are forked and paused through
the SDK. The rest are copies of those: see `paused_copies`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from torpor import Sandbox, TorporError, wire
from torpor.bench.measure import Bench, Row, timed
from torpor.sdk.local import stop_daemon

_BATCH = 10
# These wait for both pools, or the second daemon would be timed while the first fills its own.
_AFTER_QUIET = ("create", "listing a page", "fork", "resume from disk")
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
    with bench.another() as large, large.selected():
        yield from _measure(large)


def _measure(bench: Bench) -> Iterator[Row]:
    running, real, few, many = (2, 5, 10, 100) if bench.quick else (20, 100, 200, 2000)
    source, size = _run(running), f"{running} + {many:,}"
    paused = _fork_and_pause(source, range(2))  # what is set up on first use is not held for each
    first = _held(bench)
    paused += _fork_and_pause(source, range(2, real))
    second, memory = _held(bench), bench.daemon_memory("VmHWM")
    stop_daemon(bench.home)
    restarted = _held(bench)
    copies = _copy(bench, paused, many)
    for kind, count in _held(bench).items():
        more = max(second[kind] - first[kind], 0) + max(count - restarted[kind], 0)
        yield Row(f"{kind} for {many:,} paused", [more], kind, target="none", limit=0)

    with bench.another() as small:
        with small.selected():
            _copy(small, _fork_and_pause(_run(running), range(2)), few)
        before, after = _calls((small, bench), page=min(few, 100))
    for name, samples in after.items():
        baseline, target = median(before[name]), f"1.5 x with {few} paused"
        yield Row(f"{name}, {many:,} paused", samples, baseline=baseline, target=target, limit=1.5 * baseline)
    yield Row(f"{_PAGE}, {size}", after[_PAGE], target="100 ms", limit=100)
    memory = max(memory, bench.daemon_memory("VmHWM"))
    yield Row(f"daemon's peak memory, {size}", [memory], "MiB", target="200 MiB", limit=200)
    yield Row(f"the daemon starts, {size}", bench.restarts(), target="3 s", limit=3000)
    _check(copies[:: len(copies) // 3], running, many)


def _run(count: int) -> Sandbox:
    """Start `count` sandboxes, and return the one that the others are forks of."""
    source = Sandbox.create()
    source.files.write("mark", b"kept")
    source.fork(count - 1)
    return source


def _copy(bench: Bench, paused: list[str], total: int) -> list[str]:
    from torpor.bench.paused_copies import copy_paused

    stop_daemon(bench.home)
    return asyncio.run(copy_paused(bench.home, paused, list(map(_labels, range(len(paused), total)))))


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
    """Count processes, descriptors and timers with the pool empty. Each is the least of several samples."""
    bench.wait_for_pool()
    bench.request("DELETE", "/daemon/pool")
    pid = wire.daemon_pid(bench.home)  # asking opens a connection, which must not be counted
    samples = []
    for _ in range(10):
        time.sleep(0.2)
        tasks = bench.request("GET", "/daemon")["tasks"]
        descriptors = _descriptors(Path(f"/proc/{pid}/fd"))
        samples.append({"processes": _processes(bench.home), "descriptors": descriptors, "timers": tasks})
    return {kind: min(sample[kind] for sample in samples) for kind in samples[0]}


def _descriptors(folder: Path) -> int:
    """Count descriptors, except those of the records, whose few connections open on first use."""
    count = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += "records.db" not in os.readlink(path)
    return count


def _processes(home: Path) -> int:
    """Count the processes that name the home, as every guest's do."""
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += bytes(home) in path.read_bytes()
    return count


def _calls(benches: Sequence[Bench], page: int) -> list[dict[str, list[float]]]:
    found: list[dict[str, list[float]]] = [defaultdict(list) for _ in benches]
    for bench in benches:
        with bench.selected():
            Sandbox.create().terminate()  # the pool begins to fill
    for number in range(benches[0].rounds):
        turns = [(bench, _round(bench, page), samples) for bench, samples in zip(benches, found, strict=True)]
        for bench, steps, samples in itertools.cycle(turns[::-1] if number % 2 else turns):
            with bench.selected():
                if (step := next(steps, None)) is None:
                    break
                name, call = step
                for each in benches if name in _AFTER_QUIET else ():
                    with each.selected():
                        each.wait_for_pool()
                took = timed(call)
                if name is not None:
                    samples[name].append(took)
    return found


def _round(bench: Bench, page: int) -> Iterator[tuple[str | None, Callable[[], object]]]:
    """Calls, with the name under which each is timed."""
    yield "create", functools.partial(Sandbox.create, name="probe")
    probe = Sandbox.get("probe")
    for _ in range(5):
        for name, (path, query) in _PAGES.items():
            yield name, functools.partial(bench.request, "GET", path, params=query | {"limit": page})
        yield "finding by name", functools.partial(Sandbox.get, "probe")
        yield "exec", functools.partial(probe.exec, "true")
        yield "one sandbox's usage", probe.usage
        yield "one sandbox's history", probe.checkpoints
    yield "checkpoint", probe.checkpoint
    yield "fork", functools.partial(probe.fork, labels={"probe": "fork"})
    yield "terminate", Sandbox.list(labels={"probe": "fork"})[0].terminate
    yield "pause to disk", functools.partial(probe.pause, tier="disk")
    yield "resume from disk", probe.resume
    yield None, probe.terminate

"""The archive: what it adds for a small change or a fork, its speed beside restic's, and its memory."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox, durable, wire
from torpor.bench.measure import Bench, Row, timed

_FORKS = 3
_SAMPLE_SECONDS = 0.1


def run(bench: Bench) -> Iterator[Row]:
    # The first archive of a home also stores the image and the runtime, which all later ones share.
    Sandbox.create().pause("archive")
    yield from _new_bytes(bench, 64 if bench.quick else 256)
    yield from _speed(bench, 64 if bench.quick else 1024)
    yield _memory(bench, 128 if bench.quick else 4096)


def _stored(bench: Bench) -> int:
    return sum(path.stat().st_size for path in (bench.home / "archive").rglob("*") if path.is_file())


def _added_share(bench: Bench, sandbox: Sandbox) -> float:
    before = _stored(bench)
    sandbox.pause("archive")
    return 100 * (_stored(bench) - before) / sandbox.checkpoints()[-1].size_bytes


def _new_bytes(bench: Bench, mebibytes: int) -> Iterator[Row]:
    sandbox, changes = bench.holding(mebibytes), []
    sandbox.pause("archive")
    for _ in range(min(bench.rounds, 3)):
        sandbox.resume()
        sandbox.exec("head -c 1M /dev/urandom > /dev/shm/changed", check=True)
        changes.append(_added_share(bench, sandbox))
    target = "4% of the checkpoint's bytes"
    yield Row(f"archive again, 1 MiB of {mebibytes} changed", changes, "%", target=target, limit=4)
    forks = [_added_share(bench, sandbox.fork()[0]) for _ in range(_FORKS)]
    yield Row("archive an idle fork of it", forks, "%", target=target, limit=4)
    _clear(bench)


def _clear(bench: Bench) -> None:
    """Remove what a round made, so that the next shares nothing with it but the image and the runtime."""
    for sandbox in Sandbox.list()[1:]:
        sandbox.terminate()
    bench.request("POST", "/gc")


def _speed(bench: Bench, mebibytes: int) -> Iterator[Row]:
    saves, fetches, theirs = [], [], []
    for _ in range(min(bench.rounds, 3)):
        sandbox = bench.holding(mebibytes)
        folder = bench.home / "checkpoints" / str(sandbox.pause("disk").checkpoint_id)
        bench.wait_for_pool()
        if shutil.which("restic"):
            theirs.append(_restic(bench.scratch / "restic", folder))
        saves.append(timed(lambda: sandbox.pause("archive")))  # noqa: B023
        # A second checkpoint of a resting sandbox is hard links to the first: a fetch, and no guest.
        fetches.append(timed(sandbox.checkpoint))
        _clear(bench)
    for index, (verb, samples) in enumerate((("archive", saves), ("fetch", fetches))):
        baseline = median(each[index] for each in theirs) if theirs else None
        target = "no slower than restic" if theirs else "install restic to compare"
        yield Row(f"{verb} {mebibytes} MiB", samples, baseline=baseline, target=target, limit=baseline)


def _restic(scratch: Path, folder: Path) -> tuple[float, float]:
    """Backing up and restoring the same files, on the same disk. The restore is flushed, as ours is."""

    def restic(*arguments: str | Path) -> None:
        own = {"RESTIC_PASSWORD": "bench", "RESTIC_CACHE_DIR": str(scratch / "cache")}
        argv = ["restic", "--quiet", "--repo", scratch / "repository", *arguments]
        subprocess.run(argv, env=os.environ | own, check=True, capture_output=True)

    def restore() -> None:
        restic("restore", "latest", "--target", scratch / "restored")
        for path in (scratch / "restored").rglob("*"):
            durable.sync(path)

    try:
        restic("init")
        return timed(lambda: restic("backup", folder)), timed(restore)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _memory(bench: Bench, mebibytes: int) -> Row:
    """Measure peak memory while archiving. The bytes are in files, so a host with less RAM can run this."""
    sandbox = Sandbox.create(disk_mb=2 * mebibytes)
    sandbox.exec(f"head -c {mebibytes}M /dev/urandom > data", check=True)
    sandbox.pause("disk")
    finished, peak = threading.Event(), [0.0]

    def sample() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            peak.append(bench.daemon_memory() + _workers_memory(wire.daemon_pid(bench.home)))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        sandbox.pause("archive")
        sandbox.checkpoint()
    finally:
        finished.set()
        sampler.join()
    name = f"daemon and its worker, moving {mebibytes} MiB"
    return Row(name, [max(peak)], "MiB", target="under 400 MiB", limit=400)


def _workers_memory(daemon: int | None) -> float:
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if b"torpor.checkpoints.archive.worker" in (process / "cmdline").read_bytes():
                status = (process / "status").read_text()
                if f"PPid:\t{daemon}\n" in status:
                    total += int(status.split("VmRSS:")[1].split()[0])
    return total / 1024

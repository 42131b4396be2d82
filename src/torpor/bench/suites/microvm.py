"""Pause, resume and fork of microVMs, beside bare QEMU with the same accelerator and method."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox, TorporError
from torpor.bench import bare_qemu
from torpor.bench.measure import Bench, Row, timed
from torpor.bench.suites.lifecycle import reply
from torpor.runtime.microvm.machine import MicrovmSettings

_FORKS = 8
_MEMORY_MB = 1536  # for both sizes, so that they differ only in what they hold


def run(bench: Bench) -> Iterator[Row]:
    label = "microVM (emulated)" if MicrovmSettings.load().microvm_accel == "tcg" else "microVM"
    empty = None
    for mebibytes in (0,) if bench.quick else (0, 1024):
        try:
            sandbox = bench.holding(mebibytes, runtime="microvm", memory_mb=_MEMORY_MB)
        except TorporError as error:
            if error.code not in ("kvm_unusable", "unsupported_host"):
                raise
            print(f"microvm: not measured: {error}", file=sys.stderr)
            return
        pauses, resumes, bare = _cycles(bench, sandbox)
        restore, save = map(median, zip(*bare, strict=True))
        name, bound = f"{label}, {mebibytes} MiB", "1.2 x (save + fsync + hashing)"
        yield Row(f"{name}: durable pause", pauses, baseline=save, target=bound, limit=1.2 * save)
        yield Row(f"{name}: resume", resumes, baseline=restore, target="1.2 x bare QEMU", limit=1.2 * restore)
        if empty is None:
            empty = median(resumes)
            forks = sandbox.fork(_FORKS)
            for fork in forks:
                reply(fork)
            sizes = [_shared_size(fork) for fork in forks]
            yield Row(f"{label}: each of {_FORKS} idle forks, PSS", sizes, "MiB", target="50 MiB", limit=50)
        else:
            bound = "1.5 x an empty one"
            yield Row(
                f"{name}: resume beside 0 MiB", resumes, baseline=empty, target=bound, limit=1.5 * empty
            )
        bench.clear()


def _cycles(bench: Bench, sandbox: Sandbox) -> tuple[list[float], list[float], list[tuple[float, float]]]:
    def resume() -> None:
        sandbox.resume()
        reply(sandbox)

    pauses, resumes, bare = [], [], []
    sandbox.pause("disk")
    for _ in range(bench.rounds):
        bench.wait_for_pool()
        checkpoint = bench.home / "checkpoints" / str(sandbox.info().checkpoint_id)
        bare.append(asyncio.run(bare_qemu.cycle(checkpoint, bench.scratch, sandbox.id)))
        resumes.append(timed(resume))
        bench.wait_for_pool()
        pauses.append(timed(sandbox.pause))
        sandbox.pause("disk")
    return pauses, resumes, bare


def _shared_size(sandbox: Sandbox) -> float:
    """The PSS, in MiB, of all the processes that name its instance."""
    instance, total = str(sandbox.info().instance_id).encode(), 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if instance in (process / "cmdline").read_bytes():
                total += int((process / "smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return total / 1024

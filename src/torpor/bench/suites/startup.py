"""What a program or a person waits for before anything happens, beside a bare interpreter's start."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from torpor import Sandbox
from torpor.bench.measure import Bench, Row, timed

_PROGRAMS = {
    "torpor --help": (["-m", "torpor", "--help"], 300),
    "import torpor": (["-c", "import torpor"], 150),
    "from torpor import Sandbox": (["-c", "from torpor import Sandbox"], None),
    "torpor ls": (["-m", "torpor", "ls"], None),
}


def _starts(bench: Bench, arguments: list[str]) -> list[float]:
    start = functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    start()  # the first may compile
    return [timed(start) for _ in range(3 * bench.rounds)]


def run(bench: Bench) -> Iterator[Row]:
    Sandbox.list()
    bench.wait_for_pool()
    bare = median(_starts(bench, ["-c", "pass"]))
    for name, (arguments, limit) in _PROGRAMS.items():
        target = f"{limit} ms" if limit else ""
        yield Row(name, _starts(bench, arguments), baseline=bare, target=target, limit=limit)
    yield Row("the daemon starts, empty", bench.restarts(), baseline=bare, target="3 s", limit=3000)

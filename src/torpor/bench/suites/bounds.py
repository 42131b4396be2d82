"""The time to refuse an oversized request, beside the time that Python takes merely to parse its body."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from statistics import median
from typing import Any

from torpor.bench.measure import Bench, Row, timed
from torpor.errors import InvalidError, LimitError, TorporError
from torpor.sdk.client import connect
from torpor.sdk.transport import finish

_LIMIT_MS, _LIMIT_MIB = 100, 64


def _bodies() -> Iterator[tuple[str, dict[str, Any]]]:
    yield "1.9 million numbers in egress", {"egress": [1] * 1_900_000}
    yield "a million empty lists in egress", {"egress": [[]] * 1_000_000}
    yield "500,000 strings in egress", {"egress": ['a"b'] * 500_000}
    yield "20,000 wrong variables", {"env": dict.fromkeys(map(str, range(20_000)), 0)}
    yield "29,000 unknown fields", dict.fromkeys(map(str, range(29_000)), 0)


def _refuse(body: bytes) -> None:
    client = connect(blocking=True).with_headers({"content-type": "application/json"})
    try:
        finish(client.json("POST", "/sandboxes", content=body))
    except (InvalidError, LimitError):
        return
    raise TorporError("a request past a bound was accepted")


def run(bench: Bench) -> Iterator[Row]:
    with bench.settings(TORPOR_POOL_SIZE="0"):  # a new daemon, whose peak no other suite has raised
        bench.request("GET", "/daemon")
        before, rounds = bench.daemon_memory(), range(3 * bench.rounds)
        for name, value in _bodies():
            body = json.dumps(value, separators=(",", ":")).encode()
            parsing = median(timed(functools.partial(json.loads, body)) for _ in rounds)
            samples = [timed(functools.partial(_refuse, body)) for _ in rounds]
            yield Row(f"refusing {name}", samples, "ms", parsing, f"{_LIMIT_MS} ms", _LIMIT_MS)
        grown = bench.daemon_memory("VmHWM") - before
        yield Row("the daemon's growth at its peak", [grown], "MiB", None, f"{_LIMIT_MIB} MiB", _LIMIT_MIB)

"""What E2B's Python SDK takes beyond ours. The two take turns, so that a change of load falls on both."""

from __future__ import annotations

import importlib
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torpor import Sandbox
from torpor.bench.measure import Bench, Row, timed

_ALLOWANCE_MS = 15
_COMMAND_RATIO = 1.5
_INSTALLED = 'case ":${PATH}:" in *:"$HOME/.tool":*) ;; *) export PATH="$HOME/.tool:$PATH" ;; esac\n'


def _row(name: str, pairs: list[tuple[float, float]]) -> Row:
    ours = statistics.median(each for each, _ in pairs)
    target, limit = f"at most {_ALLOWANCE_MS} ms over ours", ours + _ALLOWANCE_MS
    return Row(f"{name} through E2B's SDK", [each for _, each in pairs], "ms", ours, target, limit)


def _command_row(name: str, own: Sandbox, other: Any, rounds: int) -> Row:
    """Compare `commands.run`, which asks for a login shell, with `exec`, which does not."""
    commands = lambda: own.exec("true"), lambda: other.commands.run("true")
    pairs = [(timed(commands[0]), timed(commands[1])) for _ in range(1 + 10 * rounds)][1:]
    ours, theirs = statistics.median(each for each, _ in pairs), [each for _, each in pairs]
    target = f"at most {_COMMAND_RATIO} x exec"
    return Row(f"{name} through E2B's SDK", theirs, "ms", ours, target, _COMMAND_RATIO * ours)


def run(bench: Bench) -> Iterator[Row]:
    if importlib.util.find_spec("e2b") is None:
        print("e2b: left out, since E2B's SDK is not installed; `pip install e2b` adds it", file=sys.stderr)
        return
    url = bench.request("POST", "/daemon/loopback")["url"]
    key = bench.request("POST", "/keys", {"role": "admin"})["key"].replace("torpor_", "e2b_")
    options = {"api_url": url, "sandbox_url": url, "api_key": key, "domain": "sbx.localhost", "debug": False}
    theirs = importlib.import_module("e2b").Sandbox

    def create(make: Callable[[], Any]) -> float:
        bench.wait_for_pool()
        took = timed(make)
        bench.clear()
        return took

    makers = Sandbox.create, lambda: theirs.create(**options)
    for make in makers:
        create(make)
    yield _row("create", [(create(makers[0]), create(makers[1])) for _ in range(2 * bench.rounds)])

    own, other = Sandbox.create(), theirs.create(**options)
    bench.wait_for_pool()
    yield _command_row("a command", own, other, bench.rounds)
    # What installers such as rustup and uv leave behind.
    other.files.write(".tool/env", _INSTALLED)
    other.commands.run("mkdir -p .local/bin; echo '. \"$HOME/.tool/env\"' | tee -a .profile .bashrc")
    yield _command_row("a command with a changed profile", own, other, bench.rounds)

    def resume(pause: Callable[[], object], wake: Callable[[], object]) -> float:
        pause()
        return timed(wake)

    rounds = range(2 * bench.rounds)
    yield _row(
        "resume", [(resume(own.pause, own.resume), resume(other.pause, other.connect)) for _ in rounds]
    )

"""Output's rate, a terminal's echo, and `run_code`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from torpor import Chunk, Sandbox
from torpor.bench.measure import Bench, Row, timed
from torpor.errors import TorporError
from torpor.sdk.terminal import Terminal
from torpor.units import MIB

_LARGE_WRITES = "dd if=/dev/zero bs=1M count={} status=none"
_SMALL_WRITES = "head -c {}M /dev/zero"


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise TorporError(f"the benchmark got {found!r:.200} in place of {wanted!r}")


def run(bench: Bench) -> Iterator[Row]:
    with Sandbox.create() as sandbox:
        bench.wait_for_pool()
        yield from _output(bench, sandbox)
        yield _echo(bench, sandbox)
        yield Row("first run_code", [timed(lambda: sandbox.run_code("0"))])
        cells = [timed(lambda: _expect(sandbox.run_code("1+1").text, "2")) for _ in range(20 * bench.rounds)]
        yield Row('run_code("1+1")', cells, target="under 20 ms", limit=20)


def _output(bench: Bench, sandbox: Sandbox) -> Iterator[Row]:
    def collect(command: str, mebibytes: int) -> None:
        _expect(len(sandbox.exec(command.format(mebibytes)).stdout_bytes), mebibytes * MIB)

    def stream(command: str, mebibytes: int) -> None:
        items = sandbox.exec_stream(command.format(mebibytes))
        _expect(sum(len(item.data) for item in items if isinstance(item, Chunk)), mebibytes * MIB)

    for name, read, command, size in (
        ("exec", collect, _LARGE_WRITES, 64),
        ("streamed", stream, _LARGE_WRITES, 64 if bench.quick else 512),
        ("exec, small writes", collect, _SMALL_WRITES, 64),
    ):
        rates = [size * 1000 / timed(functools.partial(read, command, size)) for _ in range(bench.rounds)]
        # The baseline is the same program with nobody reading.
        alone = size * 1000 / timed(functools.partial(sandbox.exec, f"{command.format(size)} > /dev/null"))
        yield Row(f"output, {name}", rates, "MiB/s", alone, "100 MiB/s or more", limit=100, at_least=True)


def _echo(bench: Bench, sandbox: Sandbox) -> Row:
    """From a key being sent to bash showing it, over the connection that `torpor shell` uses."""
    terminal = Terminal(sandbox.spawn("PS1=ready bash --norc", pty=True), 0)
    with contextlib.closing(terminal.output()) as output:
        shown = b""
        while not shown.endswith(b"ready"):
            shown += next(output)

        def press() -> None:
            terminal.write(b"a")
            while b"a" not in next(output):
                pass

        samples = [timed(press) for _ in range(20 * bench.rounds)]
    return Row("terminal echo", samples, target="under 10 ms", limit=10)

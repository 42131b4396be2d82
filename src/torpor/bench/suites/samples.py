"""An eval's samples as forks of one prepared group, as Inspect's back end makes them, and each set up afresh.

The set-up mostly waits, so several at once take no longer than one. That favours setting up afresh.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from torpor import AsyncGroup
from torpor.bench.measure import Bench, Row, timed
from torpor.integrations.containers import Container, Prepared

_AT_ONCE = 4  # as Inspect runs Docker on two cores; fixed, so that runs compare
# Writes files and loads data, takes the given seconds in all, and then serves from memory.
_SERVICE = """
import os, socket, sys, time
ready_at = time.monotonic() + float(sys.argv[1])
for number in range(200):
    open(f"part-{number}", "wb").write(os.urandom(16 << 10))
data = os.urandom(32 << 20)
time.sleep(max(0, ready_at - time.monotonic()))
server = socket.create_server(("", 7000))
open("ready", "w").close()
while True:
    with server.accept()[0] as connection:
        connection.sendall(b"%d\\n" % len(data))
"""
_WORK = ["bash", "-c", "cat < /dev/tcp/127.0.0.1/7000"]


def run(bench: Bench) -> Iterator[Row]:
    count, seconds = (2, 1) if bench.quick else (20, 10)

    async def set_up(seconds: float) -> AsyncGroup:
        service: dict[str, Any] = {"image": "base", "command": ["python3", "-c", _SERVICE, str(seconds)]}
        service["healthcheck"] = {"test": ["CMD", "test", "-e", "ready"], "interval": "0.1s", "retries": 1000}
        return await AsyncGroup.from_compose(bench.scratch, files=[{"services": {"default": service}}])

    async def afresh(seconds: float, count: int) -> None:
        async def start() -> tuple[AsyncGroup, dict[str, Container]]:
            return (group := await set_up(seconds)), await Container.all_of(group)

        await _samples(count, start)

    async def forked() -> None:
        async with await set_up(seconds) as group:
            prepared = await Prepared.of(group)
            await _samples(count, lambda: prepared.fork({}))

    asyncio.run(afresh(0, 1))  # so that neither side boots the image
    bench.wait_for_pool()
    baseline = timed(lambda: asyncio.run(afresh(seconds, count))) / 1000
    bench.wait_for_pool()
    took = timed(lambda: asyncio.run(forked())) / 1000
    name = f"{count} samples that share a set-up of {seconds} s, {_AT_ONCE} at a time"
    yield Row(name, [took], "s", baseline, "a third of setting each up afresh", baseline / 3)


async def _samples(
    count: int, start: Callable[[], Awaitable[tuple[AsyncGroup, dict[str, Container]]]]
) -> None:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def sample() -> None:
        async with turns:
            group, members = await start()
            async with group:
                result = await members["default"].run(_WORK, keep=1000)
            if result.stdout != f"{32 << 20}\n":
                raise RuntimeError(f"a sample's service did not answer: {result.stderr}")

    await asyncio.gather(*(sample() for _ in range(count)))

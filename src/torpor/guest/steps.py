"""Runs long work on files in short steps, so that it does not hold up other calls."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from .streams import Stream
from .trees.pack import gather

_T = TypeVar("_T")
_TURN = 0.005  # seconds of work before yielding to the loop


async def paced(steps: Iterable[_T]) -> AsyncIterator[_T]:
    due = time.monotonic() + _TURN
    for step in steps:
        yield step
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN


async def run(steps: Iterable[object]) -> None:
    async for _ in paced(steps):
        pass


async def send(stream: Stream, pieces: Iterable[bytes]) -> int:
    size = 0
    async for piece in paced(gather(pieces)):
        if piece:
            size += len(piece)
            await stream.send(piece)
    return size


async def receive(stream: Stream, take: Callable[[bytes], object]) -> None:
    """Hand over all that the stream brings. It raises if the stream is cut off rather than ended."""
    async for _ in paced(itertools.count()):
        if not (data := await stream.receive()):
            return
        take(data)

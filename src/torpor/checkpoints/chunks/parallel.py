"""Work spread over threads, with a bound on how much of it is in memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


def no_progress(done: int, total: int) -> None:
    pass


def each(work: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """Like `map`, with `width` items in hand at a time. `items` is read on the caller's thread."""
    with ThreadPoolExecutor(width) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            while running and (len(running) >= width or running[0].done()):
                yield running.popleft().result()
            running.append(pool.submit(work, item))
        while running:
            yield running.popleft().result()


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch

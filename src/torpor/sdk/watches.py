"""The stream of file events that `files.watch()` returns, in both forms."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

from torpor.sdk.file_values import FileEvent
from torpor.sdk.transport import finish


class AsyncWatch:
    """The changes in a folder, for `async for`. Watching begins once it is awaited or entered."""

    def __init__(self, lines: AsyncGenerator[dict[str, Any], None]) -> None:
        self._lines, self._started = lines, False

    async def close(self) -> None:
        """Stop watching."""
        await self._lines.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._started:
            await anext(self._lines)  # the first line says that the watch is in place
            self._started = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        await self.__aenter__()
        return FileEvent.from_json(await anext(self._lines))


class Watch:
    """The changes in a folder, for `for`. A `with` block closes it."""

    def __init__(self, events: AsyncWatch) -> None:
        self._events = events
        finish(events)

    def close(self) -> None:
        """Stop watching."""
        finish(self._events.close())

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        try:
            return finish(anext(self._events))
        except StopAsyncIteration:
            raise StopIteration from None

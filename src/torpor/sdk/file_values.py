"""What the calls on files return."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

from torpor.sdk.modes import Handle, M, call
from torpor.sdk.transport import finish
from torpor.sdk.values import Value


@dataclasses.dataclass(frozen=True)
class FileInfo(Value):
    name: str
    path: str
    type: str  # file, folder, symlink, fifo, socket or device
    size: int
    mode: int
    uid: int
    gid: int
    owner: str
    group: str
    mtime_ns: int
    link: str | None = None
    target_type: str | None = None  # of what a symbolic link leads to

    @property
    def is_dir(self) -> bool:
        return self.type == "folder"

    @property
    def mtime(self) -> float:
        return self.mtime_ns / 1e9


@dataclasses.dataclass(frozen=True)
class FileEvent(Value):
    type: str  # create, write, chmod, rename, remove or overflow
    name: str
    path: str
    is_folder: bool


@dataclasses.dataclass(frozen=True)
class Difference(Value):
    path: str
    kind: str  # added, modified or removed
    type: str


class Watch(Handle[M]):
    """Events, for `for` or `async for`. An asynchronous one is in place once awaited or entered."""

    def __init__(self, owner: Handle[M], lines: AsyncGenerator[dict[str, Any], None]) -> None:
        self._client, self._lines, self._placed = owner._client, lines, False
        if self._client.blocking:
            finish(self.__aenter__())

    @call
    async def close(self) -> None:
        await self._lines.aclose()

    def __del__(self) -> None:
        if self._client.blocking:
            with contextlib.suppress(RuntimeError):
                self.__exit__()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._placed:
            await anext(self._lines)
            self._placed = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._lines.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        await self.__aenter__()
        return FileEvent.from_json(await anext(self._lines))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._lines.aclose())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        try:
            return finish(self.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

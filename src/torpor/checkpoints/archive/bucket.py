"""Where objects are kept: the interface, and its implementation on a folder."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import Protocol

from torpor import durable
from torpor.errors import UnavailableError


class Bucket(Protocol):
    """A store of objects by key.

    A write is atomic, is on stable storage when it returns, and shows in every later listing.
    What cannot be reached raises `UnavailableError`; it never looks like an absent object.
    """

    def put(self, key: str, data: bytes) -> None: ...

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        """The object or a range of it, which is short if the object is. None if there is no such object."""

    def delete(self, key: str) -> None:
        """Delete an object. An absent one is no error."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object directly in `folder`, by its last name."""

    def folders(self, folder: str) -> list[str]:
        """The last names of the folders directly in `folder`."""

    def tidy(self, folder: str) -> None:
        """Drop what interrupted writes left behind."""


class FolderBucket:
    """A bucket in a local folder.

    The folder store of obstore will not do: it does not flush, and a checkpoint's local copy is deleted once
    a write here returns.
    """

    # No write takes this long, and one that did would fail cleanly.
    _ABANDONED_SECONDS = 600

    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A folder that is gone, as when its mount is, must not pass for an empty archive.
            if isinstance(error, FileNotFoundError) and self._root.is_dir():
                raise
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise UnavailableError(
                f"cannot use the archive folder {self._root} (TORPOR_ARCHIVE_URL): {error.strerror}",
                code="archive_full" if full else "archive_unavailable",
            ) from error

    def put(self, key: str, data: bytes) -> None:
        path = self._root / key
        with self._reaching():
            for folder in reversed(Path(key).parents[:-1]):
                if not (self._root / folder).is_dir():
                    (self._root / folder).mkdir(mode=0o700, exist_ok=True)
                    durable.sync((self._root / folder).parent)
            durable.write(path, data)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError), self._reaching(), (self._root / key).open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._reaching():
            (self._root / key).unlink()
            durable.sync((self._root / key).parent)

    def _entries(self, folder: str) -> dict[str, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError), self._reaching(), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat()
        return found

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: stat.st_size for name, stat in self._entries(folder).items() if name[0] != "."}

    def folders(self, folder: str) -> list[str]:
        return [name for name, stat in self._entries(folder).items() if S_ISDIR(stat.st_mode)]

    def tidy(self, folder: str) -> None:
        for name, stat in self._entries(folder).items():
            if (
                name[0] == "."
                and name.endswith(".tmp")
                and time.time() - stat.st_mtime > self._ABANDONED_SECONDS
            ):
                self.delete(f"{folder}/{name}")

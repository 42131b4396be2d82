"""The names, kinds and sizes in a file or folder, for the archive and for exports."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from torpor import durable

MAX_ENTRIES = 100_000
CHUNKED = "chunked"
_WITH_CONTENT = ("file", "program", CHUNKED)
_MAX_DEPTH = 64
_MAX_PATH_BYTES = 1024


class Entry(NamedTuple):
    path: str
    """Relative to the top, whose own path is empty."""
    kind: str
    """`folder`, `link`, `file`, `program` for a file that may be run, or `chunked` for one stored so."""
    size: int = 0
    target: str = ""

    @property
    def has_content(self) -> bool:
        return self.kind in _WITH_CONTENT


def scan(top: Path) -> list[Entry]:
    """List a file or folder. A folder comes before what it holds."""

    def describe(path: Path, name: str, status: os.stat_result) -> Entry:
        if stat.S_ISLNK(status.st_mode):
            return Entry(name, "link", target=os.readlink(path))
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, "folder")
        return Entry(name, "program" if status.st_mode & stat.S_IXUSR else "file", status.st_size)

    inside = sorted(top.rglob("*")) if top.is_dir() else []
    return [
        describe(top, "", top.stat()),
        *(describe(path, str(path.relative_to(top)), path.lstat()) for path in inside),
    ]


def parse(rows: Any) -> list[Entry]:
    """Entries from JSON that anyone may have written. None of them can lead outside the top."""
    if not isinstance(rows, list) or not 0 < len(rows) <= MAX_ENTRIES:
        raise ValueError("the list of files is empty or too long")
    kinds: dict[str, str] = {}
    for row in rows:
        if not isinstance(row, list) or [type(field) for field in row] != [str, str, int, str]:
            raise ValueError("an entry in the list of files is malformed")
        path, kind, size, target = row
        parent, _, name = path.rpartition("/")
        if kinds:
            placed = kinds.get(parent) == "folder" and name not in ("", ".", "..") and path[0] != "/"
        else:
            placed = path == "" and kind != "link"
        if (
            not placed
            or path in kinds
            or kind not in ("folder", "link", *_WITH_CONTENT)
            or bool(target) != (kind == "link")
            or not 0 <= size < (1 << 44 if kind in _WITH_CONTENT else 1)
            or "\0" in path + target
            or path.count("/") > _MAX_DEPTH
            or len(os.fsencode(name)) > 255
            or max(len(os.fsencode(path)), len(os.fsencode(target))) > _MAX_PATH_BYTES
        ):
            raise ValueError(f"the entry {path[:80]!r} is not allowed")
        kinds[path] = kind
    return [Entry(*row) for row in rows]


def lay_out(top: Path, entries: list[Entry]) -> None:
    """Make each entry, a file as a hole of its size. What is already there stays."""
    for entry in entries:
        path = top / entry.path
        if entry.kind == "folder":
            path.mkdir(exist_ok=True)
            path.chmod(0o755)
        elif entry.kind == "link":
            if not path.is_symlink():
                path.symlink_to(entry.target)
        else:
            with path.open("ab") as file:
                file.truncate(entry.size)
            path.chmod(0o755 if entry.kind == "program" else 0o644)


def flush(top: Path, entries: list[Entry]) -> None:
    for entry in entries:
        if entry.kind != "link":
            durable.sync(top / entry.path)

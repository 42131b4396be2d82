"""What the calls on files return."""

from __future__ import annotations

import dataclasses

from torpor.sdk.values import Value


@dataclasses.dataclass(frozen=True)
class FileInfo(Value):
    """A description of a file, a folder or a link."""

    name: str
    """The last part of its path."""
    path: str
    """Its full path."""
    type: str
    """One of `file`, `folder`, `symlink`, `fifo`, `socket` and `device`."""
    size: int
    """Its size in bytes."""
    mode: int
    """Its permission bits."""
    uid: int
    """Its owner's number."""
    gid: int
    """Its group's number."""
    owner: str
    """Its owner's name."""
    group: str
    """Its group's name."""
    mtime_ns: int
    """When it was last modified, in nanoseconds of Unix time."""
    link: str | None = None
    """The path that a symbolic link holds."""
    target_type: str | None = None
    """The type of what a symbolic link leads to."""

    @property
    def is_dir(self) -> bool:
        """Whether it is a folder."""
        return self.type == "folder"

    @property
    def mtime(self) -> float:
        """When it was last modified, as Unix time."""
        return self.mtime_ns / 1e9


@dataclasses.dataclass(frozen=True)
class FileEvent(Value):
    """One change in a watched folder."""

    type: str
    """One of `create`, `write`, `chmod`, `rename`, `remove` and `overflow`."""
    name: str
    """The path of what changed, relative to the watched folder."""
    path: str
    """Its full path."""
    is_folder: bool
    """Whether it is a folder."""


@dataclasses.dataclass(frozen=True)
class Difference(Value):
    """One path that `diff` found changed."""

    path: str
    """The full path."""
    kind: str
    """One of `added`, `modified` and `removed`."""
    type: str
    """What is at the path, such as `file` or `folder`."""

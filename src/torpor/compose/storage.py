"""Reads a service's volumes, folders, secrets and configs."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from torpor.compose.fields import optional
from torpor.compose.model import Mount, Storage
from torpor.compose.nodes import MAX_BYTES, Node

_HINTS = {"rw", "ro", "z", "Z", "cached", "delegated", "consistent"}  # all but `ro` change nothing here


class StorageReader:
    """Reads the services of one file. It remembers which has each named volume."""

    def __init__(self, root: Node, folder: Path, variables: Mapping[str, str]) -> None:
        self._root, self._folder, self._variables = root, folder, variables
        self._holders: dict[str, str] = {}

    def read(self, name: str, service: Node) -> Storage:
        storage, entries = Storage(), dict[str, Node]()
        for entry, kind, source, target, writable in _entries(service):
            if entries.setdefault(path := _absolute(entry, target), entry) is not entry:
                raise entry.invalid(f"{path[:200]} is given twice")
            if kind == "bind":
                storage.mounts[path] = Mount(entry.place, self._local(entry, source), writable)
            elif not source:
                storage.scratch.append(path)
            elif external := self._external(entry, source):
                storage.volumes[path] = external if writable else f"{external}:ro"
            elif source in self._holders:
                why = f"{self._holders[source]} has the volume {source[:80]} too"
                raise entry.unsupported(f"{why}, and Torpor keeps it on one service's own disk")
            elif not writable:
                raise entry.unsupported("a named volume is on the service's own disk, so it cannot be `ro`")
            else:
                self._holders[source], storage.kept[path] = name, source
        for kind, base in (("secrets", "/run/secrets"), ("configs", "/")):
            for entry, source, target in references(service[kind]):
                path = posixpath.normpath(posixpath.join(base, target))
                entries[path], storage.files[path] = entry, self.content(kind, entry, source)
        for path, entry in entries.items():
            for above in map(str, PurePosixPath(path).parents):
                is_mount = path in storage.mounts or path in storage.volumes
                if (
                    above in storage.mounts
                    or above in storage.volumes
                    or (is_mount and above in storage.kept)
                ):
                    raise entry.unsupported(f"Torpor cannot mount anything inside the mount at {above[:200]}")
        return storage

    def content(self, kind: str, entry: Node, name: str) -> bytes:
        """The bytes of a secret or a config."""
        declared = self._declared(kind, entry, name).only(("file", "environment", "content", "name"))
        if variable := optional(declared["environment"]):
            if variable not in self._variables:
                raise declared["environment"].invalid(f"the variable {variable[:80]} is not set")
            return self._variables[variable].encode(errors="surrogateescape")
        if declared["content"]:
            return declared["content"].text().encode(errors="replace")
        path = self._local(declared["file"], declared["file"].text())
        try:
            if not path.is_file() or path.stat().st_size > 4 * MAX_BYTES:
                raise declared["file"].invalid(f"{path} is not a file of at most 1 MiB", "path_unreadable")
            return path.read_bytes()
        except OSError as error:
            raise declared["file"].invalid(
                f"cannot read {path}: {error.strerror}", "path_unreadable"
            ) from None

    def _declared(self, kind: str, entry: Node, name: str) -> Node:
        if name not in self._root[kind].mapping():
            raise entry.invalid(f"{name[:80]!r} is not among the file's `{kind}`")
        return self._root[kind][name]

    def _external(self, entry: Node, name: str) -> str | None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            raise entry.invalid(f"{name[:80]!r} is not a volume's name; a folder begins with ./")
        declared = self._declared("volumes", entry, name).only(("external", "name", "driver", "labels"))
        if optional(declared["driver"]) not in (None, "local"):
            raise declared["driver"].unsupported("Torpor has no volume drivers")
        return optional(declared["name"]) or name if declared["external"].flag() else None

    def _local(self, entry: Node, source: str) -> Path:
        if not source or source.startswith("~") or Path(source).is_absolute() or "\0" in source:
            raise entry.unsupported(f"Torpor shares only paths relative to the file, not {source[:200]!r}")
        return (self._folder / source).resolve()


def references(node: Node) -> Iterator[tuple[Node, str, str]]:
    """Each entry of a list of secrets or configs, with its source and its target."""
    for entry in node.items():
        if isinstance(entry.value, dict):
            source = entry.only(("source", "target"))["source"].text()
            yield entry, source, optional(entry["target"]) or source
        else:
            yield entry, entry.text(), entry.text()


def _entries(service: Node) -> Iterator[tuple[Node, str, str, str, bool]]:
    """Each entry with its kind, its source if it has one, its target, and whether it may be written."""
    for entry in service["tmpfs"].items():
        yield entry, "tmpfs", "", entry.text().partition(":")[0], True
    for entry in service["volumes"].items():
        if isinstance(entry.value, dict):
            entry.only(("type", "source", "target", "read_only", "consistency", "bind", "tmpfs"))
            entry["bind"].only(("create_host_path", "selinux"))
            kind, source = entry["type"].choice("volume", "bind", "tmpfs"), optional(entry["source"])
            yield entry, kind, source or "", entry["target"].text(), not entry["read_only"].flag()
            continue
        parts = entry.text().split(":", 2)
        source, target, options = ["", *parts, ""] if len(parts) == 1 else [*parts, ""][:3]
        if unknown := set(options.split(",")) - {"", *_HINTS}:
            raise entry.unsupported(f"Torpor cannot honour the option `{min(unknown)[:80]}`")
        kind = "bind" if source.startswith((".", "/", "~")) else "volume"
        yield entry, kind, source, target, "ro" not in options.split(",")


def _absolute(entry: Node, target: str) -> str:
    if not target.startswith("/") or (path := "/" + posixpath.normpath(target).lstrip("/")) == "/":
        raise entry.invalid(f"{target[:200]!r} is not an absolute path below /")
    if len(path) > 1024:
        raise entry.invalid("the path is over 1,024 characters")
    return path

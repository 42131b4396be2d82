"""Packs a client's files for upload. The same files with the same times give the same bytes. This blocks."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from torpor.errors import InvalidError, LimitError
from torpor.images import patterns
from torpor.images.dockerfile.parsing import MAX_BYTES

Wanted = Callable[[Sequence[str]], bool]


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise LimitError(f"{path} is larger than 1 MiB", code="dockerfile_too_large")
    return patterns.decode(raw, path.name)


def find_dockerfile(path: Path) -> Path:
    if not path.is_dir():
        return path
    present = sorted(os.listdir(path))
    for wanted in ("dockerfile", "containerfile"):
        for name in present:
            if name.lower() == wanted:
                return path / name
    raise InvalidError(f"{path} holds no Dockerfile", code="path_not_found")


def _walk(root: Path, wanted: Wanted, ignore: patterns.Ignore) -> Iterator[tuple[str, ...]]:
    pending: list[tuple[str, ...]] = [()]
    while pending:
        parent = pending.pop()
        with os.scandir(root.joinpath(*parent)) as listing:
            found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
        for name, is_folder in found:
            if not wanted(parts := (*parent, name)):
                continue
            if kept := not ignore.excludes(parts):
                yield parts
            if is_folder and (kept or ignore.may_keep_below(parts)):
                pending.append(parts)


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    member = archive.gettarinfo(path, name)
    if member is None or member.isdev():  # a socket, a pipe or a device
        return
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
    if member.isreg():
        with path.open("rb") as file:
            archive.addfile(member, file)
    else:
        archive.addfile(member)


def _ignore(*candidates: Path) -> patterns.Ignore:
    return patterns.Ignore(next((read_text(path) for path in candidates if path.is_file()), ""))


def pack_path(path: Path, target: IO[bytes]) -> str:
    """Pack one file or folder, and return the pattern that names it in the archive."""
    real = path.resolve(strict=True)
    with tarfile.open(fileobj=target, mode="w") as archive:
        if real.is_dir():
            for parts in _walk(real, lambda _: True, _ignore(real / ".dockerignore")):
                _add(archive, real.joinpath(*parts), "/".join(parts))
            return "."
        _add(archive, real, path.name)
        return "*"


def pack_context(root: Path, file: Path, sources: Sequence[str], target: IO[bytes]) -> None:
    """Pack what `sources`, the Dockerfile's patterns, can name, less what `.dockerignore` excludes."""
    ignore = _ignore(file.with_name(f"{file.name}.dockerignore"), root / ".dockerignore")

    def needed(parts: Sequence[str]) -> bool:
        return any(patterns.touches(source, parts) for source in sources)

    # A variable is known only to the daemon, and a link may lead anywhere in the context.
    selected = (
        [] if any(set(source) & set("$'\"`\\") for source in sources) else list(_walk(root, needed, ignore))
    )
    if not selected or any(root.joinpath(*parts).is_symlink() for parts in selected):
        selected = list(_walk(root, lambda _: True, ignore))
    with tarfile.open(fileobj=target, mode="w") as archive:
        for parts in selected:
            _add(archive, root.joinpath(*parts), "/".join(parts))

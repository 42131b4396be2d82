"""A volume's files, reached from the host. Guests write there, so no link is ever followed."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import AsyncIterable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torpor.errors import ConflictError, ForbiddenError, InvalidError, LimitError, NotFoundError
from torpor.features.files.guest_files import check_path
from torpor.guest.trees.walk import closing, try_lstat
from torpor.runtime import owners, quota

MAX_ENTRIES = 100_000
_DEFAULT_ID = 1000  # the user of the base image
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_PLACE = os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC


class Permissions(NamedTuple):
    """The owner and mode that a caller asked for. None leaves the default or the present value."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None

    def or_defaults(self, mode: int) -> Permissions:
        defaults = (_DEFAULT_ID, _DEFAULT_ID, mode)
        return Permissions(
            *(own if own is not None else usual for own, usual in zip(self, defaults, strict=True))
        )


@dataclass(frozen=True)
class VolumeEntry:
    path: str
    type: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: float
    mtime: float
    ctime: float
    target: str | None


def _parts(path: str) -> list[str]:
    parts = [part for part in check_path(path or "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InvalidError(f"{path[:200]!r} has '..'; give a path from the volume's root", code="bad_path")
    return parts


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{path[:200]!r} in the volume: {error.strerror}"
        if error.errno == errno.ENOENT:
            raise NotFoundError(message, code="file_not_found") from None
        if error.errno == errno.EEXIST:
            raise ConflictError(f"{message}; pass force to replace it", code="file_exists") from None
        if error.errno in (errno.EACCES, errno.EPERM):
            raise ForbiddenError(message, code="permission_denied") from None
        if error.errno in (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise InvalidError(f"{message} (links are not followed here)", code="bad_path") from None
        raise


def _link(descriptor: int) -> str:
    """A path that leads to exactly what was opened, whatever a guest has renamed since."""
    return f"/proc/self/fd/{descriptor}"


def _owner(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    if not os.geteuid():
        return status.st_uid, status.st_gid
    return (0, 0) if stat.S_ISLNK(status.st_mode) else owners.stored(_link(descriptor))


def _describe(descriptor: int, parts: list[str]) -> VolumeEntry:
    status = os.fstat(descriptor)
    kind = _TYPES.get(stat.S_IFMT(status.st_mode), "unknown")
    target = os.readlink("", dir_fd=descriptor) if kind == "symlink" else None
    facts = status.st_size, stat.S_IMODE(status.st_mode), *_owner(descriptor)
    return VolumeEntry(
        "/" + "/".join(parts), kind, *facts, status.st_atime, status.st_mtime, status.st_ctime, target
    )


def _apply(descriptor: int, given: Permissions) -> None:
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise InvalidError("only a file or a folder can be given an owner or a mode", code="not_a_file")
    if (given.uid, given.gid) != (None, None):
        uid, gid = (
            old if new is None else new for old, new in zip(_owner(descriptor), given[:2], strict=True)
        )
        (owners.store if os.geteuid() else os.chown)(_link(descriptor), uid, gid)
    if given.mode is not None:
        os.chmod(_link(descriptor), given.mode)


class VolumeFiles:
    """File operations on one volume. All but `write` block."""

    def __init__(self, root: Path, charge: Callable[[int], None]) -> None:
        """`charge` raises if that many more bytes do not fit in the volume."""
        self._root, self._charge = root, charge

    def _make_folder(self, name: str, parent: int) -> None:
        if try_lstat(os.fsencode(name), parent) is None:
            self._charge(quota.BLOCK)
        os.mkdir(name, dir_fd=parent)

    def _append(self, file: BinaryIO, data: bytes) -> None:
        self._charge(quota.growth(file.tell(), file.tell() + len(data)))
        file.write(data)
        file.flush()

    def _reach(self, parts: list[str], *, make: Permissions | None = None) -> int:
        """Open a path without following links.

        With `make`, every part is a folder, and is made if it is missing.
        """
        here = os.open(self._root, _PLACE)
        for part in parts:
            with closing(here) as folder:
                made = False
                if make is not None:
                    with contextlib.suppress(FileExistsError):
                        self._make_folder(part, folder)
                        made = True
                here = os.open(part, _PLACE | (0 if make is None else os.O_DIRECTORY), dir_fd=folder)
            if made and make is not None:
                try:
                    _apply(here, make)
                except BaseException:
                    os.close(here)
                    raise
        return here

    def _give_if_empty(self) -> None:
        """Give an empty volume's root to the default user.

        A guest does this when it mounts an empty volume, and would not once there is something in it.
        """
        with closing(self._reach([])) as root, os.scandir(self._root) as entries:
            if _owner(root)[0] == 0 and next(entries, None) is None:
                _apply(root, Permissions(_DEFAULT_ID, _DEFAULT_ID))

    def stat(self, path: str) -> VolumeEntry:
        with _explained(path), closing(self._reach(parts := _parts(path))) as found:
            return _describe(found, parts)

    def change(self, path: str, given: Permissions) -> VolumeEntry:
        with _explained(path), closing(self._reach(parts := _parts(path))) as found:
            _apply(found, given)
            return _describe(found, parts)

    def listed(self, path: str, depth: int) -> list[VolumeEntry]:
        entries: list[VolumeEntry] = []

        def add(folder: int, parts: list[str], left: int) -> None:
            with closing(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)) as readable:
                names = sorted(os.listdir(readable))
            if len(entries) + len(names) > MAX_ENTRIES:
                raise LimitError(f"it holds over {MAX_ENTRIES} entries; list less", code="too_many_files")
            for name in names:
                with (
                    contextlib.suppress(FileNotFoundError),
                    closing(os.open(name, _PLACE, dir_fd=folder)) as found,
                ):
                    entries.append(entry := _describe(found, [*parts, name]))
                    if entry.type == "directory" and left > 1:
                        add(found, [*parts, name], left - 1)

        with _explained(path), closing(self._reach(parts := _parts(path))) as top:
            add(top, parts, depth)
        return entries

    def mkdir(self, path: str, given: Permissions, *, parents: bool) -> VolumeEntry:
        parts, given = _parts(path), given.or_defaults(0o755)
        self._give_if_empty()
        with _explained(path):
            if not parents:
                with closing(self._reach(parts[:-1])) as folder:
                    self._make_folder(parts[-1] if parts else ".", folder)
                return self.change(path, given)
            with closing(self._reach(parts, make=given)) as found:
                return _describe(found, parts)

    def remove(self, path: str) -> None:
        if not (parts := _parts(path)):
            raise InvalidError("a volume's root cannot be removed; delete the volume", code="bad_path")
        with _explained(path), closing(self._reach(parts[:-1])) as folder:
            try:
                os.unlink(parts[-1], dir_fd=folder)
            except IsADirectoryError:
                shutil.rmtree(parts[-1], dir_fd=folder)  # with a descriptor, it follows no link

    def open(self, path: str) -> BinaryIO:
        with _explained(path), closing(self._reach(_parts(path))) as found:
            if not stat.S_ISREG(os.fstat(found).st_mode):
                raise InvalidError(f"{path[:200]!r} is not a regular file", code="not_a_file")
            return open(_link(found), "rb")

    async def write(
        self, path: str, body: AsyncIterable[bytes], given: Permissions, *, replace: bool
    ) -> VolumeEntry:
        """Write a file, which appears whole or not at all. Folders above it are made."""
        if not (parts := _parts(path)):
            raise InvalidError("give the path of a file", code="bad_path")
        self._give_if_empty()
        staged, above = f".torpor-put-{secrets.token_hex(8)}", given._replace(mode=None).or_defaults(0o755)
        with (
            _explained(path),
            closing(await asyncio.to_thread(self._reach, parts[:-1], make=above)) as folder,
        ):
            await asyncio.to_thread(self._charge, quota.BLOCK)
            places = {"src_dir_fd": folder, "dst_dir_fd": folder}
            with open(
                os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
            ) as file:
                try:
                    async for data in body:
                        await asyncio.to_thread(self._append, file, data)
                    _apply(file.fileno(), given.or_defaults(0o644))
                    await asyncio.to_thread(os.fsync, file.fileno())
                    if replace:
                        await asyncio.to_thread(os.replace, staged, parts[-1], **places)  # frees the old one
                    else:
                        os.link(
                            staged, parts[-1], src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False
                        )
                finally:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(staged, dir_fd=folder)
                return _describe(file.fileno(), parts)

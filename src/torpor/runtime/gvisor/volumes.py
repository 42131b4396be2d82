"""What a guest holds open on its volumes, carried across a save and a restore. See `placeholders`."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torpor import durable
from torpor.errors import ConflictError, DamagedError, TorporError
from torpor.runtime import id_maps, quota, shares, supervisor
from torpor.runtime.base import Mount
from torpor.runtime.enclosed import flush
from torpor.runtime.enclosure import Enclosure
from torpor.runtime.gvisor import deleted, placeholders
from torpor.units import MIB

SHARED = "shared"  # in the instance's folder: what the guest has as /.torpor/volumes
OWN = "volumes"  # the folder behind it, which only the host can write
_COVERS = "covers"  # the private copies of files that are held for writing on read-only volumes
_HELD, _VERSION = "volumes.json", 1  # in a checkpoint
_GUEST_PATH, _DELETED = "/.torpor/volumes/", " (deleted)"


@dataclass(frozen=True)
class _Open:
    """One of the kernel's descriptors of a file on a volume."""

    link: Path
    status: os.stat_result
    volume: str
    path: str
    written: bool
    deleted: bool = False
    cover: str | None = None

    @property
    def size(self) -> int:
        return self.status.st_size if stat.S_ISREG(self.status.st_mode) else 0


class VolumeMounts:
    def __init__(
        self, folder: Path, enclosure: Enclosure, holder: Callable[[tuple[str, str]], str | None]
    ) -> None:
        """`holder` names the process that has one of `deleted_files` open, if that is known."""
        self._folder, self._enclosure, self._holder = folder, enclosure, holder
        # The files' names are fixed: a daemon reads them in instances that a former release started.
        self._mounts_file, self._plan_file = folder / "mounts.json", folder / "standins.json"
        self._remade_file = folder / "remade.json"  # descriptors of the deleted files that a restore made

    def binds(self, mounts: Sequence[Mount], disk_mb: int) -> list[tuple[Path, Path, bool]]:
        for name in (SHARED, OWN):
            self._make_folder(name)
        if mounts:
            self._mounts_file.write_text(json.dumps({m.name: [str(m.source), m.writable] for m in mounts}))
            self._make_folder(_COVERS)
            quota.set_limit(ledger := self._folder / "covers.ledger", disk_mb * MIB)
            written = (m for m in mounts if m.ledger or (m.writable and shares.is_share(m.name)))
            quotas = {m.name: [m.ledger, m.source] for m in written}
            quotas[supervisor.COPIES] = [ledger, self._folder / _COVERS]
            (self._folder / supervisor.QUOTAS).write_text(json.dumps(quotas, default=str))
        shared = self._folder / SHARED
        return [
            (self._folder / OWN, shared, False),
            *((m.source, shared / m.place, m.writable) for m in mounts),
        ]

    def in_use(self) -> bool:
        return any((self._folder / OWN).iterdir())

    def deleted_files(self, kernel: Callable[[], int]) -> list[tuple[str, str]]:
        found = self._in_use(kernel()) if self.in_use() else []
        return sorted({(each.volume, each.path) for each in found if each.deleted})

    @contextlib.asynccontextmanager
    async def recorded(
        self, kernel: Callable[[], int], checkpoint: Path, *, saves_deleted: bool
    ) -> AsyncIterator[None]:
        """Around a block that saves the guest: add the list of held files, and flush the volumes.

        It raises if a deleted file is held that has not been saved. That is known only after the attempt,
        since only that makes runsc close the files that it merely caches.
        """
        if not self.in_use():
            yield
            return
        gone: dict[int, _Open] = {}
        with contextlib.suppress(OSError):  # it has died, which the save will report
            gone = await asyncio.to_thread(self._to_be_saved, kernel()) if saves_deleted else {}
        with deleted.watching({inode: str(each.link) for inode, each in gone.items()}) as read:
            try:
                yield
            except TorporError:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._held, kernel(), read())
                raise
            saved = read() | {inode for inode, each in gone.items() if not each.size}
        await asyncio.to_thread(self._record, kernel(), checkpoint, saved)

    def _to_be_saved(self, kernel: int) -> dict[int, _Open]:
        """The deleted files that runsc could make again at a restore, by inode.

        One that still has another name would come back as a copy, and its writes would be lost.
        """
        mounts = _read(self._mounts_file, {})
        writable = (each for each in self._in_use(kernel) if mounts.get(each.volume, ("", True))[1])
        gone = {each.status.st_ino: each for each in writable if each.deleted and not each.status.st_nlink}
        if sum(each.size for each in gone.values()) > deleted.MAX_BYTES:
            largest = max(gone.values(), key=lambda each: each.size)
            raise self._unsaved(largest, "such files can be saved only up to 512 MiB")
        return gone

    def _record(self, kernel: int, checkpoint: Path, saved: Collection[int]) -> None:
        held = self._held(kernel, saved)
        for number, each in enumerate(held):
            if cover := each.pop("cover"):
                each["content"] = f"volume-file-{number}"
                shutil.copyfile(cover, checkpoint / each["content"])
        (checkpoint / _HELD).write_text(json.dumps({"version": _VERSION, "held": held}))
        flush(source for source, writable in _read(self._mounts_file, {}).values() if writable)

    @contextlib.asynccontextmanager
    async def as_saved(self, kernel: Callable[[], int], checkpoint: Path) -> AsyncIterator[None]:
        """Make the volumes look as the checkpoint expects, during a block that restores it."""
        plan = self._plan(checkpoint)
        made = self._folder / "standins.made"
        try:
            if plan:
                self._plan_file.write_text(json.dumps(plan))
                argv = [
                    sys.executable,
                    "-IS",
                    placeholders.__file__,
                    self._plan_file,
                    made,
                    self._folder / SHARED,
                ]
                code, why = await self._enclosure.run([str(each) for each in argv], timeout=3600)
                if code:
                    message = (
                        f"its processes cannot have their open file {why} back; move that aside and try again"
                    )
                    raise ConflictError(message, code="volume_changed")
            yield
            if any(held.get("deleted") for held in plan):
                gone = _descriptors([each for each in self._open(kernel()) if each.deleted])
                self._remade_file.write_text(json.dumps({inode: list(each) for inode, each in gone.items()}))
        except OSError as error:
            remade = [held["volume"] for held in plan if held.get("deleted")]
            if error.errno == errno.ENOSPC and remade and durable.has_room(self._folder, deleted.MAX_BYTES):
                message = (
                    f"the volume {remade[0]} has no room for the deleted files that its processes hold; "
                    "remove some files or raise its size_mb, and try again"
                )
                raise ConflictError(message, code="volume_changed") from error
            raise
        finally:
            if made.exists():
                await asyncio.to_thread(_remove_placeholders, made)

    def _make_folder(self, name: str) -> None:
        (self._folder / name).mkdir(exist_ok=True)
        (self._folder / name).chmod(0o755)

    def _plan(self, checkpoint: Path) -> list[dict[str, Any]]:
        if not (saved := _read(checkpoint / _HELD, None)):
            return []
        if saved["version"] > _VERSION:
            raise DamagedError("a newer Torpor wrote this checkpoint; upgrade Torpor", code="format_too_new")
        mounts, plan = _read(self._mounts_file, {}), []
        remade = {held["volume"]: held["path"] for held in saved["held"] if held.get("deleted")}
        for number, held in enumerate(saved["held"]):
            volume = held["volume"]
            if {volume, *held["path"].split("/")} & {".", ".."} or "/" in volume + held.get("content", ""):
                raise DamagedError(
                    "the checkpoint names a file outside its volumes", code="checkpoint_damaged"
                )
            self._make_folder(f"{OWN}/{volume}")
            self._make_folder(_COVERS)
            root, writable = mounts.get(volume, (str(self._folder / OWN / volume), False))
            if volume in remade and volume not in mounts:  # runsc needs a folder that it can write
                self._make_folder(root := f"{_COVERS}/{volume}.volume")
                root = str(self._folder / root)
            elif volume in remade and not writable:
                raise _deleted_error(
                    volume, remade[volume], "a copy that only reads the volume cannot have it"
                )
            covered = not writable and not held.get("deleted") and (held["written"] or "content" in held)
            extra = {
                "root": root,
                "below": "",
                "writable": writable,
                "mounted": volume in mounts,
                "stands_in": volume in remade and volume not in mounts,
                "owner": [id_maps.FIRST] * 2 if id_maps.needed() and volume not in mounts else None,
                "cover": str(self._folder / _COVERS / str(number)) if covered else None,
                "content": held.get("content") and str(checkpoint / held["content"]),
            }
            if shares.is_share(volume) and volume in mounts:
                extra |= self._in_share(volume, root)
            if held["path"]:
                plan.append(held | extra)
        return plan

    def _in_share(self, name: str, source: str) -> dict[str, Any]:
        """How `placeholders` finds a share's files: through no link, not even above the share."""
        if (self._folder / OWN / name / shares.FILE).exists():
            return {"root": str(self._folder / OWN / name)}
        status = os.stat(source)
        owner = [status.st_uid, status.st_gid] if id_maps.needed() else None
        return {"root": "/", "below": f"{source[1:]}/", "owner": owner}

    def _held(self, kernel: int, saved: Collection[int]) -> list[dict[str, Any]]:
        """What a checkpoint records of the open files. `saved` has the inodes of the deleted ones in it.

        Folders come before what is in them.
        """
        found: dict[tuple[str, str, bool], dict[str, Any]] = {}
        for each in self._in_use(kernel):
            if each.deleted and each.status.st_ino not in saved:
                raise self._unsaved(each, "this sandbox's gVisor cannot save it")
            new = {"volume": each.volume, "path": each.path, "kind": stat.S_IFMT(each.status.st_mode)}
            new |= {"written": False, "cover": each.cover}
            if each.deleted:
                new["deleted"] = True
            found.setdefault((each.volume, each.path, each.deleted), new)["written"] |= each.written
        return [found[key] for key in sorted(found)]

    def _unsaved(self, file: _Open, why: str) -> ConflictError:
        return _deleted_error(file.volume, file.path, why, self._holder((file.volume, file.path)))

    def _in_use(self, kernel: int) -> list[_Open]:
        """`_open`, without the descriptor that runsc leaks when the guest closes a remade file."""
        found, remade = list(self._open(kernel)), _read(self._remade_file, {})
        leaked = {
            inode for inode, left in _descriptors(found).items() if left < set(remade.get(str(inode), ()))
        }
        return [each for each in found if not (each.deleted and each.status.st_ino in leaked)]

    def _open(self, kernel: int) -> Iterator[_Open]:
        """The files and folders that the kernel has open on volumes."""
        covers = {os.stat(each["cover"]).st_ino: each for each in _read(self._plan_file, []) if each["cover"]}
        device, mounts = self._folder.stat().st_dev, _read(self._mounts_file, {})
        for link in Path(f"/proc/{kernel}/fd").iterdir():
            try:
                target, status, opened = os.readlink(link), link.stat(), link.lstat()
            except FileNotFoundError:
                continue
            written = bool(opened.st_mode & stat.S_IWUSR)  # the link's mode tells how it is open
            volume, _, path = target.partition(_GUEST_PATH)[2].partition("/")
            if cover := covers.get(status.st_ino) if status.st_dev == device else None:
                yield _Open(link, status, cover["volume"], cover["path"], written, cover=cover["cover"])
            elif shares.is_share(volume) and path.removesuffix(_DELETED) in ("", shares.FILE):
                # The share itself. If it has been replaced, as editors do, a restore takes the new one.
                yield _Open(link, status, volume.removesuffix(_DELETED), path and shares.FILE, written)
            elif volume:
                named_so = (
                    status.st_nlink and volume in mounts and os.path.lexists(f"{mounts[volume][0]}/{path}")
                )
                gone = path.endswith(_DELETED) and not named_so
                yield _Open(
                    link, status, volume, path.removesuffix(_DELETED) if gone else path, written, gone
                )


def _descriptors(files: Sequence[_Open]) -> dict[int, set[str]]:
    """The numbers of each inode's descriptors."""
    found: dict[int, set[str]] = {}
    for each in files:
        found.setdefault(each.status.st_ino, set()).add(each.link.name)
    return found


def _deleted_error(volume: str, path: str, why: str, holder: str | None = None) -> ConflictError:
    where = "a mounted folder" if shares.is_share(volume) else f"the volume {volume}"
    return ConflictError(
        f"{holder or 'a process'} still holds {path[:300]!r}, which has been deleted from {where}; {why}, so "
        "close it or end that process",
        code="volume_file_deleted",
    )


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_text()) if path.exists() else default


def _remove_placeholders(made: Path) -> None:
    """Remove the placeholders after a restore.

    One that the volume's writer has begun to use meanwhile stays.
    """
    for held in reversed([json.loads(line) for line in made.read_text().splitlines()]):
        with contextlib.suppress(OSError), placeholders.place(held) as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            if not held["mounted"] or status.st_ino != held["inode"]:
                continue
            if stat.S_ISDIR(status.st_mode):
                os.rmdir(name, dir_fd=folder)
            elif held["writable"] or stat.S_ISLNK(status.st_mode) or not status.st_size:
                os.unlink(name, dir_fd=folder)

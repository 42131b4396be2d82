"""What a guest holds open on its volumes, carried across a save and a restore. See `placeholders`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import stat
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from torpor import durable
from torpor.errors import ConflictError, DamagedError
from torpor.runtime import quota, supervisor
from torpor.runtime.base import Mount
from torpor.runtime.enclosure import Enclosure
from torpor.runtime.gvisor import placeholders
from torpor.units import MIB

SHARED = "shared"  # in the instance's folder: what the guest has as /.torpor/volumes
_OWN = "volumes"  # the folder behind it, which only the host can write
_COVERS = "covers"  # the private copies of files that are held for writing on read-only volumes
_HELD, _VERSION = "volumes.json", 1  # in a checkpoint
_GUEST_PATH, _DELETED = "/.torpor/volumes/", " (deleted)"


class VolumeMounts:
    def __init__(self, folder: Path, enclosure: Enclosure) -> None:
        self._folder, self._enclosure = folder, enclosure
        # The files' names are fixed: a daemon reads them in instances that a former release started.
        self._mounts_file, self._plan_file = folder / "mounts.json", folder / "standins.json"

    def binds(self, mounts: Sequence[Mount], disk_mb: int) -> list[tuple[Path, Path, bool]]:
        for name in (SHARED, _OWN, *(f"{_OWN}/{mount.name}" for mount in mounts)):
            self._make_folder(name)
        if mounts:
            self._mounts_file.write_text(json.dumps({m.name: [str(m.source), m.writable] for m in mounts}))
            self._make_folder(_COVERS)
            quota.set_limit(ledger := self._folder / "covers.ledger", disk_mb * MIB)
            quotas = {m.name: [m.ledger, m.source] for m in mounts if m.ledger}
            quotas[supervisor.COPIES] = [ledger, self._folder / _COVERS]
            (self._folder / supervisor.QUOTAS).write_text(json.dumps(quotas, default=str))
        shared = self._folder / SHARED
        return [
            (self._folder / _OWN, shared, False),
            *((m.source, shared / m.name, m.writable) for m in mounts),
        ]

    def in_use(self) -> bool:
        return any((self._folder / _OWN).iterdir())

    def refuse_deleted(self, kernel: int) -> None:
        """Raise if the guest holds a deleted file on a volume.

        Call it after an attempt to save, since only that makes runsc close the files that it merely caches.
        """
        self._held(kernel)

    def record(self, kernel: int, checkpoint: Path) -> None:
        """Add the list of held files to a checkpoint that runsc has just written, and flush the volumes.

        Blocks.
        """
        held = self._held(kernel)
        for number, each in enumerate(held):
            if cover := each.pop("cover"):
                each["content"] = f"volume-file-{number}"
                shutil.copyfile(cover, checkpoint / each["content"])
        (checkpoint / _HELD).write_text(json.dumps({"version": _VERSION, "held": held}))
        for source, writable in _read(self._mounts_file, {}).values():
            if writable:
                durable.sync_disk(Path(source))

    @contextlib.asynccontextmanager
    async def as_saved(self, checkpoint: Path) -> AsyncIterator[None]:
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
        for number, held in enumerate(saved["held"]):
            volume = held["volume"]
            if {volume, *held["path"].split("/")} & {".", ".."} or "/" in volume + held.get("content", ""):
                raise DamagedError(
                    "the checkpoint names a file outside its volumes", code="checkpoint_damaged"
                )
            self._make_folder(f"{_OWN}/{volume}")
            self._make_folder(_COVERS)
            root, writable = mounts.get(volume, (str(self._folder / _OWN / volume), False))
            covered = not writable and (held["written"] or "content" in held)
            extra = {
                "root": root,
                "writable": writable,
                "mounted": volume in mounts,
                "cover": str(self._folder / _COVERS / str(number)) if covered else None,
                "content": held.get("content") and str(checkpoint / held["content"]),
            }
            if held["path"]:
                plan.append(held | extra)
        return plan

    def _held(self, kernel: int) -> list[dict[str, Any]]:
        """The files and folders that the kernel has open on volumes. Folders come before what is in them."""
        covers = {os.stat(each["cover"]).st_ino: each for each in _read(self._plan_file, []) if each["cover"]}
        device, mounts = self._folder.stat().st_dev, _read(self._mounts_file, {})
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for link in Path(f"/proc/{kernel}/fd").iterdir():
            try:
                target, status, opened = os.readlink(link), link.stat(), link.lstat()
            except FileNotFoundError:
                continue
            volume, _, path = target.partition(_GUEST_PATH)[2].partition("/")
            if cover := covers.get(status.st_ino) if status.st_dev == device else None:
                volume, path = cover["volume"], cover["path"]
            elif not volume:
                continue
            elif path.endswith(_DELETED) and not (
                status.st_nlink and volume in mounts and os.path.lexists(f"{mounts[volume][0]}/{path}")
            ):
                raise ConflictError(
                    f"a process still holds {path.removesuffix(_DELETED)[:300]!r}, which has been deleted "
                    f"from the volume {volume}; a deleted open file on a volume cannot be saved, so close it "
                    "or end that process",
                    code="volume_file_deleted",
                )
            new = {"volume": volume, "path": path, "kind": stat.S_IFMT(status.st_mode), "written": False}
            each = found.setdefault((volume, path), new | {"cover": cover and cover["cover"]})
            each["written"] |= bool(opened.st_mode & stat.S_IWUSR)  # the link's mode tells how it is open
        return [found[key] for key in sorted(found)]


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_text()) if path.exists() else default


def _remove_placeholders(made: Path) -> None:
    """Remove the placeholders after a restore.

    One that the volume's writer has begun to use meanwhile stays.
    """
    for held in reversed([json.loads(line) for line in made.read_text().splitlines()]):
        with contextlib.suppress(OSError), placeholders.entry(held["root"], held["path"]) as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            if not held["mounted"] or status.st_ino != held["inode"]:
                continue
            if stat.S_ISDIR(status.st_mode):
                os.rmdir(name, dir_fd=folder)
            elif held["writable"] or stat.S_ISLNK(status.st_mode) or not status.st_size:
                os.unlink(name, dir_fd=folder)

"""Adds a record for whatever is stored and has none. No row and no file is deleted."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from torpor.checkpoints import local
from torpor.core import home_contents
from torpor.core.builds import image_of
from torpor.core.ids import recovered_name
from torpor.core.lifecycle.attaching import NO_TIMERS
from torpor.core.principal import DEFAULT_PROJECT
from torpor.errors import ConflictError, DamagedError
from torpor.features.images.catalogue import Image
from torpor.features.repair import describing
from torpor.features.repair.describing import Unreadable
from torpor.features.storage.collecting import named_by_records
from torpor.features.storage.metadata import Rows
from torpor.features.volumes.feature import needed
from torpor.features.volumes.store import DEFAULT_SIZE_MB, LEDGERS, Use
from torpor.images.model import ImageInfo
from torpor.records import archived, checkpoints, events, groups, images, sandboxes, volumes
from torpor.records.archived import CopyState
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxFields, SandboxRecord, State, Tier
from torpor.records.volumes import Access
from torpor.runtime import quota
from torpor.units import MIB

_GUESSED = (
    "its name, labels, project and settings were not stored with it. It has no network until you allow some"
)
_UNDATED = (
    "its name, its labels and its checkpoints' dates were not stored with it, "
    "so it may rest on an older one; see `torpor history`"
)


class Rebuilder:
    def __init__(self, home: Path, host: str, connection: sa.Connection, bases: dict[str, ImageInfo]) -> None:
        self._home, self._host, self._connection = home, host, connection
        self._guests, self._folders = home_contents.guests(home), home_contents.checkpoints(home)
        self._images = {each.build.image: image_of(each.build) for each in self._living()} | bases
        for description in connection.scalars(sa.select(images.table.c.description)):
            image = Image.model_validate(description).info
            self._images[image.digest] = image
        self._new: set[str] = set()  # sandboxes that had no record
        self.added: list[str] = []
        self.lost: list[str] = []

    def _living(self) -> list[SandboxRecord]:
        return sandboxes.where(self._connection, sandboxes.table.c.state != State.TERMINATED)

    def _all(self, *columns: sa.Column[Any]) -> set[str]:
        return {value for column in columns for value in self._connection.scalars(sa.select(column))}

    def known_in_archive(self) -> set[str]:
        settled = sa.select(archived.table.c.checkpoint_id).where(archived.table.c["copy"] != CopyState.BEGUN)
        return set(self._connection.scalars(settled))

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, DamagedError) as error:
            self.lost.append(f"{what}: it cannot be read ({error})")

    def add_volumes(self) -> None:
        names: dict[str, str] = {}
        for guest in self._guests.values():
            with contextlib.suppress(OSError, ValueError):
                names |= {folder.name: name for name, (folder, _) in describing.mounts(guest).items()}
        known = self._all(volumes.table.c.id, volumes.deleted.c.id)
        for volume_id, folder in home_contents.volumes(self._home).items():
            if volume_id not in known:
                if not (name := names.get(volume_id)) or volumes.named(
                    self._connection, DEFAULT_PROJECT, name
                ):
                    name = recovered_name(volume_id)
                    self.lost.append(f"volume {name}: its name and project were not stored with it")
                row = {"id": volume_id, "project_id": DEFAULT_PROJECT, "name": name, "host": self._host}
                found = {"created_at": folder.stat().st_mtime, "size_mb": self._size_mb(volume_id, name)}
                self._connection.execute(volumes.table.insert(), row | found)
                self.added.append(f"volume {name}")

    def _size_mb(self, volume_id: str, name: str) -> int | None:
        try:
            limit = quota.read_limit(self._home / LEDGERS / volume_id)
        except (OSError, ValueError):
            self.lost.append(
                f"volume {name}: its size was not stored with it, so it now holds {DEFAULT_SIZE_MB} MiB; "
                "see `torpor volume update`"
            )
            return DEFAULT_SIZE_MB
        return limit and limit // MIB

    def add_guests(self) -> None:
        named = self._all(sandboxes.table.c.instance_id)
        for instance_id in sorted(self._guests.keys() - named):
            with self._reading(f"the guest in {self._guests[instance_id]}"):
                record = self._add_sandbox(
                    describing.guest_folder(self._guests[instance_id], self._images, self._host)
                )
                moved = "".join(f". Its volume is now at {path}" for path in record.spec.volumes)
                self.lost.append(f"sandbox {record.name}: {_GUESSED}{moved}")

    def add_archived(self, found: Iterable[Rows | Unreadable], *, borrowed: bool) -> None:
        readable = []
        for each in found:
            if isinstance(each, Unreadable):
                self.lost.append(f"{each.what}: {each.why}")
            else:
                readable.append(each)
        # The newest first, so that it is the one which a sandbox is put on.
        for rows in sorted(readable, key=lambda rows: -rows.checkpoint.created_at):
            point = rows.checkpoint
            if point.id in self._folders:
                point = dataclasses.replace(point, tier=Tier.DISK)
            if checkpoints.get(self._connection, point.id) is None:
                self._add_checkpoint(point, rows.sandbox)
            checkpoints.update(self._connection, point.id, tier=point.tier)
            archived.begin(self._connection, point)
            archived.update(self._connection, point.id, copy=CopyState.COMPLETE, borrowed=borrowed)

    def add_folders(self, folders: dict[str, Path]) -> None:
        for checkpoint_id in sorted(folders.keys() - self._all(checkpoints.table.c.id)):
            with self._reading(f"checkpoint {checkpoint_id}"):
                self._add_checkpoint(describing.checkpoint_folder(folders[checkpoint_id], self._images), None)
                self.lost.append(f"sandbox {recovered_name(checkpoint_id)}: {_GUESSED}")

    def _add_checkpoint(self, point: CheckpointRecord, described: SandboxRecord | None) -> None:
        connection = self._connection
        resting = _resting_on(point)
        if (owner := sandboxes.get(connection, point.sandbox_id)) is None:
            plain = SandboxRecord(
                *(point.sandbox_id, point.project_id, self._host, point.spec, point.build),
                *(point.created_at or time.time(), time.time()),
                name=point.name,
            )
            owner = self._add_sandbox(
                dataclasses.replace(described or plain, **resting | {"host": self._host})
            )
            if not point.created_at:
                self.lost.append(f"sandbox {owner.name}: {_UNDATED}")
        elif self._is_behind(owner, point):
            if owner.checkpoint_id and (former := checkpoints.get(connection, owner.checkpoint_id)):
                checkpoints.update(connection, former.id, kind=_lasting(former.kind))
            owner = sandboxes.update(connection, owner, **resting)
        if point.kind is CheckpointKind.IMAGE and not images.is_committed_as(connection, point.id):
            point = dataclasses.replace(point, kind=CheckpointKind.MANUAL, name=recovered_name(point.id))
            self.lost.append(f"checkpoint {point.name}: it was a committed image, whose name is gone")
        if point.id not in (owner.checkpoint_id, owner.autosave_id):  # or the daemon would collect it
            name = point.name or (recovered_name(point.id) if owner.state is State.TERMINATED else None)
            point = dataclasses.replace(point, kind=_lasting(point.kind), name=name)
        point = dataclasses.replace(point, created_at=point.created_at or time.time())
        try:
            checkpoints.insert(connection, point)
        except ConflictError:
            checkpoints.insert(connection, point := dataclasses.replace(point, name=recovered_name(point.id)))
        with contextlib.suppress(OSError, DamagedError):  # it is only in the archive
            sizes = local.parts(self._home / "checkpoints" / point.id)
            checkpoints.recount(connection, point.id, sizes, point.created_at)
        self.added.append(f"checkpoint {point.name or point.id}")

    def _is_behind(self, owner: SandboxRecord, point: CheckpointRecord) -> bool:
        """Whether the checkpoint is of a later moment than all that the records have of its sandbox."""
        head = checkpoints.get(self._connection, owner.checkpoint_id or "")
        runs = owner.instance_id in self._guests or (owner.instance_id and owner.host != self._host)
        later = point.created_at > max(
            owner.changed_at, owner.files_saved_at or 0, head.created_at if head else 0
        )
        return later and not runs and owner.state is not State.TERMINATED and owner.id not in self._new

    def _add_sandbox(self, record: SandboxRecord) -> SandboxRecord:
        try:
            record = sandboxes.insert(self._connection, record)
        except ConflictError:
            self.lost.append(f"sandbox {record.id}: its name {record.name} belongs to another now")
            record = sandboxes.insert(self._connection, dataclasses.replace(record, name=None))
        if record.group_id and not groups.get(self._connection, record.group_id):
            groups.insert(
                self._connection, groups.GroupRecord(record.group_id, record.project_id, record.created_at)
            )
            self.lost.append(f"group {record.group_id}: its name, labels and checkpoints")
        for use in map(Use._make, needed(record.spec).items()):
            if volume := volumes.named(self._connection, record.project_id, use.name):
                claim = {"sandbox_id": record.id, "volume_id": volume.id, "project_id": record.project_id}
                access = Access.WRITE if use.writable else Access.FOLLOW
                self._connection.execute(volumes.claims.insert(), claim | {"access": access})
            else:
                self.lost.append(f"sandbox {record.id}: it cannot run until there is a volume {use.name}")
        event = {"project_id": record.project_id, "sandbox_id": record.id, "at": time.time()}
        self._connection.execute(
            events.table.insert(), event | {"kind": "repaired", "actor": "local", "data": {}}
        )
        self._new.add(record.id)
        self.added.append(f"sandbox {record.name or record.id}")
        return record

    def add_images(self) -> None:
        named = images.digests(self._connection) | self._images.keys()
        in_use = named_by_records(self._connection)
        for path in self._home.glob("artifacts/[!.]*"):
            if path.name not in named and describing.is_image(path):
                image = Image(name=recovered_name(path.name), digest=path.name, size=path.stat().st_size)
                images.put(self._connection, DEFAULT_PROJECT, image.stored)
                self.added.append(f"image {image.name}")
                if path.name not in in_use:
                    self.lost.append(f"image {image.name}: its name and settings were not stored with it")

    def drop_ttls(self) -> None:
        """Remove the `ttl` of this host's sandboxes, since any may have been lifted after these records."""
        for record in self._living():
            if record.expires_at is not None and record.host == self._host:
                sandboxes.update(self._connection, record, expires_at=None)
                self.lost.append(
                    f"sandbox {record.name or record.id}: its ttl was removed, as it may be out of date"
                )

    def list_missing(self, folders: Iterable[str]) -> None:
        present = {*folders, *self.known_in_archive()}
        standing = {record.checkpoint_id: record for record in self._living() if record.saved}
        for point in checkpoints.where(self._connection):
            if point.id not in present and (point.name or point.id in standing):
                what = f"checkpoint {point.name or point.id} of sandbox {point.sandbox_id}"
                self.lost.append(f"{what}: it is neither in the home nor in the archive")
        here = home_contents.volumes(self._home)
        for volume in volumes.where(self._connection, volumes.table.c.host == self._host):
            if volume.id not in here:
                self.lost.append(f"volume {volume.name}: its folder is gone")


def _resting_on(point: CheckpointRecord) -> SandboxFields:
    """The values of a sandbox whose newest state is this checkpoint."""
    values: SandboxFields = {"tier": None, "reason": None, "expires_at": None, **NO_TIMERS}
    values |= {"instance_id": None, "checkpoint_id": None, "autosave_id": None}
    values |= {"build": point.build, "changed_at": time.time(), "files_saved_at": point.created_at or None}
    if point.kind is CheckpointKind.AUTOSAVE:  # so that a start says how far back its files go
        reason = "its record was lost while it ran"
        return values | {"state": State.FAILED, "saved": False, "autosave_id": point.id, "reason": reason}
    state = State.PAUSED if point.memory else State.STOPPED
    return values | {"state": state, "tier": point.tier, "saved": True, "checkpoint_id": point.id}


def _lasting(kind: CheckpointKind) -> CheckpointKind:
    return CheckpointKind.MANUAL if kind in (*checkpoints.TRANSIENT, CheckpointKind.AUTOSAVE) else kind

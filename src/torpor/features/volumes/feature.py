"""Gives sandboxes their volumes."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.features.volumes import sizes, store
from torpor.features.volumes.store import Use
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec
from torpor.records.volumes import Access, claims
from torpor.runtime.base import Mount

# In `Spec.extra`: it descends from a sandbox with volumes or mounts, and so may hold copies of their files.
_HAD_VOLUMES = "had_volumes"


def _access(record: SandboxRecord, use: Use) -> Access:
    return Access.WRITE if use.writable else Access.FOLLOW if record.checkpoint_id else Access.READ


def _uses(record: SandboxRecord) -> list[Use]:
    return sorted(map(Use.parse, record.spec.volumes.values()))


class Volumes(Feature):
    async def start(self) -> None:
        store.root(self.host).mkdir(mode=0o700, exist_ok=True)  # what guests make in it is for no other user
        store.ledgers(self.host).mkdir(mode=0o700, exist_ok=True)

    async def started(self) -> None:
        self.host.tasks.spawn(store.finish_deletions(self.host))
        self.host.tasks.spawn(sizes.refresh_ledgers(self.host))

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        if not record.spec.volumes:
            if origin is not None and (origin.has_folders or _HAD_VOLUMES in origin.extra):
                return record.spec.changed(extra=record.spec.extra | {_HAD_VOLUMES: {}})
            return record.spec
        uses = store.check_uses(record.spec.volumes)
        # The very same object only if it was inherited. An equal one was asked for, and so may be writable.
        if origin is not None and record.spec.volumes is origin.volumes:
            uses = {path: use._replace(writable=False) for path, use in uses.items()}

        def check(connection: sa.Connection) -> None:
            for use in uses.values():
                volume = store.require(connection, record.project_id, use.name)
                store.refuse_conflict(volume, _access(record, use))

        await self.host.records.read(check)
        return record.spec.changed(volumes={path: str(use) for path, use in uses.items()})

    async def mounts(self, record: SandboxRecord) -> list[Mount]:
        async def mount(use: Use) -> Mount:
            volume = await self.host.records.read(lambda c: store.require(c, record.project_id, use.name))
            folder = store.require_here(self.host, volume)
            ledger = await sizes.ledger(self.host, volume.id) if use.writable else None
            return Mount(use.name, folder, use.writable, ledger)

        if not record.spec.has_folders and _HAD_VOLUMES in record.spec.extra:
            # A runtime limits those copies only where it has a mount.
            (empty := store.ledgers(self.host) / "empty").mkdir(exist_ok=True)
            return [Mount(".empty", empty, False)]
        return [await mount(use) for use in _uses(record)]

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        config["volumes"] = {path: Use.parse(text)._asdict() for path, text in record.spec.volumes.items()}

    async def after_handshake(self, record: SandboxRecord, guest: Guest) -> None:
        if record.spec.has_folders:
            await guest.call("volumes.check")

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        for use in _uses(record):
            volume = store.require(connection, record.project_id, use.name, lock=True)
            store.refuse_conflict(volume, access := _access(record, use))
            claim = {"sandbox_id": record.id, "volume_id": volume.id, "project_id": record.project_id}
            connection.execute(claims.insert(), claim | {"access": access})

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if after.state is State.TERMINATED and after.spec.volumes:
            connection.execute(claims.delete().where(claims.c.sandbox_id == after.id))

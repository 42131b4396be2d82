"""Gives sandboxes their volumes."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.core import volumes
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.core.volumes import Use
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import Spec
from torpor.records.volumes import Access, claims
from torpor.runtime.base import Mount


def _access(record: SandboxRecord, use: Use) -> Access:
    return Access.WRITE if use.writable else Access.FOLLOW if record.checkpoint_id else Access.READ


def _uses(record: SandboxRecord) -> list[Use]:
    return sorted(map(Use.parse, record.spec.volumes.values()))


class Volumes(Feature):
    async def start(self) -> None:
        volumes.root(self.host).mkdir(
            mode=0o700, exist_ok=True
        )  # what guests make in it is for no other user

    async def started(self) -> None:
        self.host.tasks.spawn(volumes.finish_deletions(self.host))

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        if not record.spec.volumes:
            return record.spec
        uses = volumes.check_uses(record.spec.volumes)
        # The very same object only if it was inherited. An equal one was asked for, and so may be writable.
        if origin is not None and record.spec.volumes is origin.volumes:
            uses = {path: use._replace(writable=False) for path, use in uses.items()}

        def check(connection: sa.Connection) -> None:
            for use in uses.values():
                volume = volumes.require(connection, record.project_id, use.name)
                volumes.refuse_conflict(volume, _access(record, use))

        await self.host.records.read(check)
        return record.spec.changed(volumes={path: str(use) for path, use in uses.items()})

    async def mounts(self, record: SandboxRecord) -> list[Mount]:
        def find(connection: sa.Connection, use: Use) -> Mount:
            volume = volumes.require(connection, record.project_id, use.name)
            return Mount(use.name, volumes.require_here(self.host, volume), use.writable)

        uses = _uses(record)
        return await self.host.records.read(lambda c: [find(c, use) for use in uses]) if uses else []

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        config["volumes"] = {path: Use.parse(text)._asdict() for path, text in record.spec.volumes.items()}

    async def greeted(self, record: SandboxRecord, guest: Guest) -> None:
        if record.spec.volumes:
            await guest.channel.call("volumes.check")

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        for use in _uses(record):
            volume = volumes.require(connection, record.project_id, use.name, lock=True)
            volumes.refuse_conflict(volume, access := _access(record, use))
            claim = {"sandbox_id": record.id, "volume_id": volume.id, "project_id": record.project_id}
            connection.execute(claims.insert(), claim | {"access": access})

    def written(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if after.state is State.TERMINATED and after.spec.volumes:
            connection.execute(claims.delete().where(claims.c.sandbox_id == after.id))

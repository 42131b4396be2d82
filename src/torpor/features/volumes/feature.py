"""Gives sandboxes their volumes."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.errors import ConflictError, InvalidError, NotFoundError
from torpor.features.volumes import sizes, store
from torpor.features.volumes.store import Use
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import MOUNTS_HOST, Spec
from torpor.records.volumes import Access, claims, table
from torpor.runtime.base import Mount

# In `Spec.extra`: it descends from a sandbox with volumes or mounts, and so may hold copies of their files.
_HAD_VOLUMES = "had_volumes"


def _access(record: SandboxRecord, use: Use) -> Access:
    return Access.WRITE if use.writable else Access.FOLLOW if record.checkpoint_id else Access.READ


def _uses(record: SandboxRecord) -> list[Use]:
    return sorted(map(Use.parse, record.spec.volumes.values()))


def needed(spec: Spec) -> dict[str, bool]:
    """The volumes that a sandbox has or will get at its next start, and whether it may then write each."""
    uses = sorted(map(Use.parse, (*spec.volumes.values(), *spec.settled().volumes.values())))
    return dict(uses)  # a writable use sorts last


async def obstacle_in(guest: Guest, path: str, *, is_file: bool = False) -> str | None:
    """Why a folder, or a file, cannot be mounted at this path of a running guest."""
    try:
        found = await guest.call("files.stat", {"path": path, "user": "0"})
    except NotFoundError:
        return None
    except InvalidError:
        why = "it is not below a folder"
    else:
        if (found.get("target_type", found.get("type")) == "folder") != is_file:
            return None
        why = "it is a folder" if is_file else "it is not a folder"
    return f"nothing can be mounted at {path!r}: {why}; choose another path"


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
                store.refuse_conflict(volume, _access(record, use), record.id)

        await self.host.records.read(check)
        return record.spec.changed(volumes={path: str(use) for path, use in uses.items()})

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        if record.spec.volumes is former.volumes and record.spec.mounts is former.mounts:
            return record.spec
        uses, had = store.check_uses(record.spec.volumes), needed(former)

        def check(connection: sa.Connection) -> set[str]:
            found = {use: store.require(connection, record.project_id, use.name) for use in uses.values()}
            for use, volume in found.items():
                if had.get(use.name) != use.writable:
                    store.refuse_conflict(volume, Access.WRITE if use.writable else Access.READ, record.id)
            return {volume.host for volume in found.values()}

        hosts = await self.host.records.read(check)
        if record.spec.mounts:  # new ones are this host's
            hosts.add(former.extra[MOUNTS_HOST] if record.spec.mounts is former.mounts else self.host.name)
        if record.group_id:  # it cannot follow a volume without the others
            hosts.add(record.host)
        if self.host.cluster.shared and len(hosts) > 1:
            message = (
                f"its folders would be on different hosts ({', '.join(sorted(hosts))}); use those of one"
            )
            raise ConflictError(message, code="volume_unavailable")
        extra = record.spec.extra
        if former.has_folders:  # a rollback can bring back processes that have their files open
            extra = extra | {_HAD_VOLUMES: {}}
        return record.spec.changed(volumes={path: str(use) for path, use in uses.items()}, extra=extra)

    async def remounting(self, record: SandboxRecord, guest: Guest) -> None:
        for path in record.spec.volumes:
            if why := await obstacle_in(guest, path):
                raise InvalidError(why, code="invalid_volume")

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
            _claim(connection, record, use.name, _access(record, use))

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if after.state is not State.TERMINATED and before.spec is after.spec:
            return
        had, needs = needed(before.spec), {} if after.state is State.TERMINATED else needed(after.spec)
        for name in sorted(had.keys() | needs.keys()):
            if had.get(name) == needs.get(name):
                continue
            named = sa.select(table.c.id).where(table.c.project_id == after.project_id, table.c.name == name)
            own = claims.c.sandbox_id == after.id, claims.c.volume_id.in_(named)
            if name not in needs:
                connection.execute(claims.delete().where(*own))
            elif had.get(name):  # from writing to reading, which nobody can be in the way of
                connection.execute(claims.update().where(*own), {"access": Access.READ})
            else:
                connection.execute(claims.delete().where(*own))
                _claim(connection, after, name, Access.WRITE if needs[name] else Access.READ)


def _claim(connection: sa.Connection, record: SandboxRecord, name: str, access: Access) -> None:
    volume = store.require(connection, record.project_id, name, lock=True)
    store.refuse_conflict(volume, access, record.id)
    claim = {"sandbox_id": record.id, "volume_id": volume.id, "project_id": record.project_id}
    connection.execute(claims.insert(), claim | {"access": access})

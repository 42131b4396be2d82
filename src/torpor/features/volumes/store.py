"""Named folders that outlive sandboxes: making, finding and deleting them, and who may mount them."""

from __future__ import annotations

import asyncio
import posixpath
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from torpor import durable, faults
from torpor.core import principal
from torpor.core.host import Host, coded_errors
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.ids import new_id
from torpor.errors import ConflictError, InvalidError, NotFoundError
from torpor.records import volumes
from torpor.records.spec import check_name, is_text
from torpor.records.volumes import Access, VolumeRecord, table
from torpor.runtime import children

DEFAULT_SIZE_MB = 10240
LEDGERS = "volume-ledgers"  # in the home
_RESERVED = ("/.torpor", "/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname")


class Use(NamedTuple):
    """A value of `Spec.volumes`: `NAME`, or `NAME:ro`."""

    name: str
    writable: bool

    @classmethod
    def parse(cls, text: str) -> Use:
        name, colon, mode = text.partition(":")
        if colon and mode.lower() not in ("ro", "rw"):
            raise InvalidError(f"{text[:80]!r} is not NAME, NAME:ro or NAME:rw", code="invalid_volume")
        return cls(check_name(name, "volume name"), mode.lower() != "ro")

    def __str__(self) -> str:
        return self.name if self.writable else f"{self.name}:ro"


def check_uses(given: Mapping[str, str]) -> dict[str, Use]:
    """Validate a sandbox's volumes, and return them by normalised absolute path."""
    uses: dict[str, Use] = {}
    for text, value in given.items():
        use = Use.parse(value)
        twice = any(use.name == other.name for other in uses.values())
        if why := obstacle(text, uses) or (twice and f"{use.name} is already mounted at another path"):
            raise InvalidError(f"a volume cannot be mounted at {text[:200]!r}: {why}", code="invalid_volume")
        uses[normal_path(text)] = use
    return uses


def normal_path(text: str) -> str:
    return "/" + posixpath.normpath(text).lstrip("/")


def obstacle(text: str, taken: Iterable[str]) -> str | None:
    """Why nothing can be mounted at this path in a guest that has mounts at those that are `taken`."""
    path = normal_path(text)
    if not text.startswith("/") or not is_text(text) or any(len(n.encode()) > 255 for n in path.split("/")):
        return "the key is an absolute path in the sandbox, such as '/data'"
    clash = next((each for each in (*_RESERVED, *taken) if _overlap(each, path)), None)
    return clash and f"it overlaps {clash}; choose another path"


def _overlap(one: str, other: str) -> bool:
    return posixpath.commonpath([one, other]) in (one, other)


def root(host: Host) -> Path:
    return host.home / "volumes"


def ledgers(host: Host) -> Path:
    """The folder of ledgers, which can be made again from the records and the volumes."""
    return host.home / LEDGERS


def require(
    connection: sa.Connection, project_id: str, name: str, *, lock: bool = False, only: str | None = None
) -> VolumeRecord:
    """Find a volume by name, or raise.

    With `only`, an id, another that has taken the name since is not found.
    """
    if (
        name.isascii()
        and name.isprintable()
        and (found := volumes.named(connection, project_id, name, lock=lock))
    ):
        if only not in (None, found.id):
            message = f"that volume {name} has been deleted, and another has its name now"
            raise NotFoundError(message, code="volume_not_found")
        return found
    message = f"there is no volume {name[:80]!r}; make it with Volume.create() or `torpor volume create`"
    raise NotFoundError(message, code="volume_not_found")


def require_here(host: Host, volume: VolumeRecord) -> Path:
    folder = root(host) / volume.id
    if not folder.is_dir():
        where = f"is missing from {folder}" if volume.host == host.name else f"is on the host {volume.host}"
        raise ConflictError(f"the volume {volume.name} {where}", code="volume_unavailable")
    return folder


def refuse_conflict(volume: VolumeRecord, access: Access, own_id: str) -> None:
    keeps_out = {Access.WRITE: (Access.WRITE, Access.READ), Access.READ: (Access.WRITE,), Access.FOLLOW: ()}
    for sandbox_id, other in volume.users.items():
        if other in keeps_out[access] and sandbox_id != own_id:
            raise ConflictError(
                f"the volume {volume.name} takes one writer or many readers, and sandbox {sandbox_id} has it "
                f"to {other}; take it from that one first, or fork it",
                code="volume_in_use",
            )


async def create(
    host: Host,
    project_id: str,
    name: str,
    *,
    size_mb: int = DEFAULT_SIZE_MB,
    or_get: bool = False,
    receipt: Receipt[VolumeRecord] = no_receipt,
) -> VolumeRecord:
    name, now = check_name(name, "volume name"), host.clock.now()
    new = VolumeRecord(new_id("vol"), project_id, name, host.name, now, size_mb, principal.agent_id())
    folder = root(host) / new.id

    def write(connection: sa.Connection) -> VolumeRecord:
        found = volumes.named(connection, project_id, name)
        if found and not or_get:
            message = f"there is a volume {name!r} already; choose another name, or pass if_exists='get'"
            raise ConflictError(message, code="name_taken")
        if not found:
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
            durable.sync(folder.parent)
            connection.execute(table.insert(), {key: getattr(new, key) for key in table.c.keys()})  # noqa: SIM118
            host.events.add(connection, project_id, None, "volume_created", {"volume": name})
        receipt(connection, found or new)
        return found or new

    with coded_errors():
        return await host.records.write(write)


async def delete(
    host: Host,
    project_id: str,
    name: str,
    receipt: Receipt[VolumeRecord] = no_receipt,
    *,
    only: str | None = None,
) -> VolumeRecord:
    def write(connection: sa.Connection) -> VolumeRecord:
        volume = require(connection, project_id, name, lock=True, only=only)
        principal.require_agent_made(volume.agent_id, f"the volume {name}", "delete")
        if volume.host != host.name:
            require_here(host, volume)
        if volume.users:
            users = ", ".join(list(volume.users)[:5])
            raise ConflictError(
                f"the volume {name} is mounted by {users}; take it from those first", code="volume_in_use"
            )
        connection.execute(table.delete().where(table.c.id == volume.id))
        connection.execute(volumes.deleted.insert(), {"id": volume.id, "project_id": project_id})
        host.events.add(connection, project_id, None, "volume_deleted", {"volume": name})
        receipt(connection, volume)
        return volume

    async def run() -> VolumeRecord:
        volume = await host.records.write(write)
        faults.point("volume-deleted")
        await _remove(host, volume.id)
        return volume

    return await host.tasks.shielded(run())


async def finish_deletions(host: Host) -> None:
    """Remove the folders of volumes whose deletion is on record.

    No other folder is removed, since lost records must not cost anybody their data.
    """
    for volume_id in await host.records.read(lambda c: c.scalars(sa.select(volumes.deleted.c.id)).all()):
        if (root(host) / volume_id).exists():
            await _remove(host, volume_id)


async def _remove(host: Host, volume_id: str) -> None:
    # These two follow no link, and cope with folders that a guest has locked or nested without end.
    folder = root(host) / volume_id
    (ledgers(host) / volume_id).unlink(missing_ok=True)
    for program, *options in (("chmod", "-R", "u+rwX"), ("rm", "-rf")):
        await children.run([shutil.which(program) or f"/bin/{program}", *options, "--", folder], timeout=3600)
    if not await asyncio.to_thread(folder.exists):
        await host.records.write(
            lambda c: c.execute(volumes.deleted.delete().where(volumes.deleted.c.id == volume_id))
        )

"""The interface between one host and the fleet that it may belong to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import sqlalchemy as sa

from torpor.core.slots import Slot
from torpor.records import checkpoints, sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import Records
from torpor.records.sandboxes import SandboxRecord, Tier
from torpor.records.spec import Spec


class Cluster:
    """The behaviour of a single host, which owns everything and shares nothing. A fleet overrides it."""

    shared = False  # whether other hosts use the same records and archive
    poll_seconds: float | None = None  # how often to look for events that other hosts have written

    def __init__(self, records: Records) -> None:
        self._records = records

    async def open(self) -> None:
        """Begin to take sandboxes. Every feature has started by now, and every guest is adopted."""

    # Ownership

    async def load_slot(self, slot: Slot) -> None:
        """Read the record of a locked slot. Raise if another host owns the sandbox."""
        slot.known = await self._records.read_inline(lambda connection: sandboxes.get(connection, slot.id))

    def owns(self, sandbox_id: sa.ColumnElement[str] | None = None) -> sa.ColumnElement[bool]:
        """A SQL condition: this host owns the sandbox of the query's row, or the one with this id."""
        return sa.true()

    def tends(self, sandbox_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        """A SQL condition: this host cleans up after the sandbox, which may have been terminated."""
        return sa.true()

    def holds(self) -> sa.ColumnElement[bool]:
        """A SQL condition: the checkpoint of the query's row may have a folder on this host."""
        return checkpoints.table.c.tier == Tier.DISK

    def leads(self) -> bool:
        """Whether this host does the chores that only one host should do."""
        return True

    def may_send(self) -> bool:
        """Whether traffic may leave this host for any sandbox."""
        return True

    def is_forwarded(self) -> bool:
        """Whether the present call was made on another host."""
        return False

    # Placement

    async def place(self, project_id: str, spec: Spec, checkpoint: CheckpointRecord | None) -> None:
        """Return if this host should create the sandbox. Otherwise raise, to send the call elsewhere."""

    async def lent(self, source_id: str) -> tuple[SandboxRecord, str] | None:
        """The source and the checkpoint id of a fork that the source's own host had no room for."""
        return None

    # Replication: whatever another host would need goes to shared storage before a record points to it.

    async def share_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        """Upload a checkpoint that is about to be committed."""

    async def share_aside(
        self, slot: Slot, checkpoint: CheckpointRecord, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Upload a background save, releasing the sandbox's lock meanwhile.

        Raises `OvertakenError` if the sandbox has changed by then, or if `wanted` is false.
        """

    async def share_build(self, record: SandboxRecord) -> None:
        """Upload the artifacts that a new sandbox runs on."""

    async def share_artifacts(self, project_id: str, digests: Iterable[str]) -> None:
        """Upload these artifacts, unless shared storage has them."""

    async def share_file(self, project_id: str, path: Path) -> None:
        """Upload a file under its own name, which must be unique."""

    async def fetch_file(self, project_id: str, path: Path) -> None:
        """Download what `share_file` uploaded, unless this host has it."""

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        """Download an artifact that another host has shared, unless this host has it."""

    async def secret_changed(self, project_id: str, name: str) -> None:
        """Tell the other hosts whose running guests use this secret."""

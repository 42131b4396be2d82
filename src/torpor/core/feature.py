"""How the rest of the core takes part in the lifecycle, which knows none of it by name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from torpor.images.model import ImageInfo
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Spec
from torpor.runtime.base import Mount

if TYPE_CHECKING:
    from torpor.core.guest import Guest
    from torpor.core.host import Host
    from torpor.core.slots import Slot


class Feature:
    """Every hook is optional.

    Hooks that concern one sandbox run under its lock, so they must not call a lifecycle operation or
    `calls.channel` on it; they can use `Guest.channel`, or spawn a task. Hooks with a `connection`
    run in the database's thread, inside the transaction, and an error undoes the whole move.
    """

    def __init__(self, host: Host) -> None:
        self.host = host

    async def start(self) -> None:
        """Before any guest is adopted. An error stops the daemon."""

    async def started(self) -> None:
        """After adoption, just before the first request."""

    async def close(self) -> None:
        """The daemon is stopping. Guests go on."""

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        """Refuse or amend a new sandbox's settings. `origin` has those of the checkpoint that it copies."""
        return record.spec

    def replacing(self, record: SandboxRecord) -> None:
        """A rollback or a promotion is about to replace the sandbox's state. Raise to refuse."""

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        """A guest is about to start. Raise to refuse it, before that has cost anybody anything.

        `count` sandboxes like this one are to run: several in a fork, none if it only reads files.
        """

    async def make_room(
        self,
        record: SandboxRecord,
        checkpoint: CheckpointRecord | None,
        verify: Callable[[], Awaitable[None]],
    ) -> None:
        """The last step before a guest starts. Await `verify`, which may raise, before evicting others."""

    async def mounts(self, record: SandboxRecord) -> list[Mount]:
        return []

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        """Add to what the agent is told. Runs on every create and wake, so it must be quick."""

    async def after_handshake(self, record: SandboxRecord, guest: Guest) -> None:
        """A new guest has taken its config. Raise if it is not fit to be the sandbox's."""

    async def find_image(self, project_id: str, name: str) -> tuple[ImageInfo, Path] | None:
        """An image other than `base`, and its file."""
        return None

    async def warm_up(self, guest: Guest, image: ImageInfo) -> None:
        """An image with a `start` command has booted, and is about to be saved for all its sandboxes."""

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        """A new sandbox's row has been inserted."""

    def before_transition(self, before: SandboxRecord, after: SandboxRecord) -> Spec:
        """Amend the settings of a sandbox whose state is about to change, in the same transaction."""
        return after.spec

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        """A sandbox's row has been changed."""

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        """A new or changed row is durable. Must not raise."""

    async def before_rest(self, slot: Slot, guest: Guest) -> None:
        """A running guest is about to be frozen for a pause or a sleep. Be quick. Must not raise."""

    def attached(self, slot: Slot, guest: Guest) -> None:
        """The guest has become the sandbox's, by any move or by adoption. Must not raise."""

    def detached(self, slot: Slot, guest: Guest) -> None:
        """The guest is about to be killed, or left to the next daemon. Must not raise."""

    def killed(self, guest: Guest) -> None:
        """A guest that was attached has no process any more. Must not raise."""

    async def memory_saved(self, slot: Slot, guest: Guest, checkpoint: CheckpointRecord) -> None:
        """The guest has been written to a checkpoint that has no record yet, and has not run since."""

    async def recover(self, slot: Slot, reason: str) -> bool:
        """The guest died with unsaved state. True if this has dealt with it; if not, the sandbox fails."""
        return False

    def rewinding(
        self, connection: sa.Connection, record: SandboxRecord, checkpoint: CheckpointRecord | None
    ) -> None:
        """A recovery puts the sandbox back to this checkpoint, or to its boot."""

    async def rewound(self, record: SandboxRecord, guest: Guest, checkpoint: CheckpointRecord | None) -> None:
        """That is durable, and the new guest can reach nothing outside yet. Raise if it must not go on."""

    async def archive(self, slot: Slot) -> None:
        """Move a sandbox that rests on disk to the `archive` tier."""

    async def fetch_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        """The checkpoint's folder is needed and is not on this host's disk."""

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        """`Host.artifacts` lacks something that a checkpoint needs."""

    async def arrived(self, record: SandboxRecord) -> None:
        """The sandbox has come from another host of the fleet, and has no guest yet. May be repeated."""

    def departed(self, record: SandboxRecord) -> None:
        """The sandbox has gone to another host of the fleet. Must not raise."""

    def checkpoint_added(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """A checkpoint's row has been inserted."""

    def checkpoint_removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """A checkpoint's row has been deleted."""

    def warnings(self, record: SandboxRecord) -> list[str]:
        """What the sandbox's user must know."""
        return []

    def awake_because(self, slot: Slot) -> list[str]:
        """What keeps a running sandbox from idle sleep."""
        return []

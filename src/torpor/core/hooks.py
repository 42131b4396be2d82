"""The hooks through which features take part in the lifecycle."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from torpor.core.guest import Guest
from torpor.core.slots import Slot
from torpor.images.model import ImageInfo
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Spec
from torpor.runtime.base import Mount

log = logging.getLogger(__name__)


class Hooks:
    """The methods that the kernel calls on every feature, in the registry's order. Each is optional.

    Hooks that concern one sandbox run under its lock, so they must not call a lifecycle operation or
    `calls.channel` on it. They can use `Guest.channel`, or spawn a task.
    """

    # The daemon's life

    async def start(self) -> None:
        """Set up, before any guest is adopted. An error stops the daemon."""

    async def started(self) -> None:
        """Begin background work, after adoption and just before the first request."""

    async def close(self) -> None:
        """Release what `start` acquired. Guests keep running."""

    # Before the commit: an error refuses the operation

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        """Refuse or amend a new sandbox's settings. `origin` has those of the checkpoint that it copies."""
        return record.spec

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        """Refuse or amend the settings that an update asks for. These and `former` are both `settled`."""
        return record.spec

    async def remounting(self, record: SandboxRecord, guest: Guest) -> None:
        """Check a running guest that is about to be saved, and restored with the record's further folders."""

    def replacing(self, record: SandboxRecord) -> None:
        """Check a rollback or a promotion that is about to replace the sandbox's state."""

    async def before_start(
        self, record: SandboxRecord, checkpoint: CheckpointRecord | None, count: int
    ) -> None:
        """Check that a guest may start, before any other is evicted for it.

        `count` sandboxes like this one are to run: several in a fork, none if it only reads files.
        """

    async def make_room(
        self,
        record: SandboxRecord,
        checkpoint: CheckpointRecord | None,
        verify: Callable[[], Awaitable[None]],
    ) -> None:
        """Free memory for a guest that starts next. Await `verify`, which may raise, before evicting."""

    async def after_handshake(self, record: SandboxRecord, guest: Guest) -> None:
        """Check a new guest that has taken its configuration."""

    async def saving_memory(self, slot: Slot, guest: Guest) -> None:
        """Prepare for the frozen guest to be written to a checkpoint."""

    async def memory_saved(self, slot: Slot, guest: Guest, checkpoint: CheckpointRecord) -> None:
        """Note that the guest was written to a checkpoint with no record yet, and has not run since."""

    async def rewound(self, record: SandboxRecord, guest: Guest, checkpoint: CheckpointRecord | None) -> None:
        """Check a recovered guest. `rewinding` is committed, but the guest cannot reach the network yet."""

    async def arrived(self, record: SandboxRecord) -> None:
        """Take in a sandbox that has migrated here and has no guest yet. The call may be repeated."""

    # In the transaction: these run in the database's thread, and an error undoes the whole commit

    def created(self, connection: sa.Connection, record: SandboxRecord) -> None:
        """A new sandbox's row has been inserted."""

    def before_transition(self, before: SandboxRecord, after: SandboxRecord) -> Spec:
        """Amend the settings of a sandbox whose state is about to change."""
        return after.spec

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        """A sandbox's row has been changed."""

    def rewinding(
        self, connection: sa.Connection, record: SandboxRecord, checkpoint: CheckpointRecord | None
    ) -> None:
        """A recovery is putting the sandbox back to this checkpoint, or to its boot."""

    def checkpoint_added(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """A checkpoint's row has been inserted."""

    def checkpoint_removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        """A checkpoint's row has been deleted."""

    # Notifications, most of them after the commit: they run inside `failure_logged`, and stop nothing

    def after_commit(self, before: SandboxRecord | None, after: SandboxRecord) -> None:
        """A new or changed row is durable."""

    async def before_rest(self, slot: Slot, guest: Guest) -> None:
        """A running guest is about to be frozen for a pause or a sleep. The pause waits, so be quick."""

    def attached(self, slot: Slot, guest: Guest) -> None:
        """The guest has become the sandbox's, by any move or by adoption."""

    def detached(self, slot: Slot, guest: Guest) -> None:
        """The guest is about to be killed, or left to the next daemon."""

    def departed(self, record: SandboxRecord) -> None:
        """The sandbox has migrated to another host."""

    # Providers: the kernel asks for something that only a feature can supply

    async def mounts(self, record: SandboxRecord) -> list[Mount]:
        """The host's folders to mount in the sandbox's next guest."""
        return []

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        """Add to the guest agent's configuration. It runs on every create and wake, so be quick."""

    async def find_image(self, project_id: str, name: str) -> tuple[ImageInfo, Path] | None:
        """Look up an image other than `base`, and its file."""
        return None

    async def warm_up(self, guest: Guest, image: ImageInfo) -> None:
        """Run an image's `start` command in a guest that is about to be saved for all its sandboxes."""

    async def recover(self, slot: Slot, reason: str) -> bool:
        """Deal with a guest that died with unsaved state. If no feature returns True, the sandbox fails."""
        return False

    async def archive(self, slot: Slot) -> None:
        """Move a sandbox that rests on disk to the `archive` tier."""

    async def fetch_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        """Bring a checkpoint's folder to this host's disk."""

    async def fetch_artifact(self, project_id: str, digest: str) -> None:
        """Bring an artifact that a checkpoint needs into `Host.artifacts`."""

    def warnings(self, record: SandboxRecord) -> list[str]:
        """The warnings to show in the sandbox's description."""
        return []

    def awake_because(self, slot: Slot) -> list[str]:
        """The reasons that keep a running sandbox from idle sleep."""
        return []


@contextlib.contextmanager
def failure_logged(feature: Hooks) -> Iterator[None]:
    """Log an error from a notification, so that the move and the other features go on."""
    try:
        yield
    except Exception:
        log.exception("a hook of %s failed", type(feature).__name__)

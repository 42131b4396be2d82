"""Records, for the meter, how long each deleted checkpoint was stored."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.intervals import released

_INSERT = released.insert()


class StorageMeter(Feature):
    def checkpoint_removed(self, connection: sa.Connection, checkpoint: CheckpointRecord) -> None:
        kept = ("project_id", "sandbox_id", "size_bytes", "created_at")
        row = {name: getattr(checkpoint, name) for name in kept}
        connection.execute(_INSERT, row | {"ended_at": max(checkpoint.created_at, self.host.clock.now())})

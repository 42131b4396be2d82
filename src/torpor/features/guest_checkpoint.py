"""`torpor checkpoint`, as the guest calls it."""

from __future__ import annotations

from typing import Any

from torpor.channel import Stream
from torpor.core.feature import Feature
from torpor.core.idempotency import Receipt
from torpor.core.lifecycle import history
from torpor.errors import InvalidError, LimitError
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import check_name
from torpor.units import MIB, format_size

MAX_CHECKPOINTS = 100


def _refuse_too_many(record: SandboxRecord, line: list[CheckpointRecord]) -> None:
    """Limit a guest's own checkpoints in number, and in size to its `disk_mb` plus the last one."""
    own = [each for each in line if each.sandbox_id == record.id and each.kind is CheckpointKind.GUEST]
    size, limit = sum(each.held_bytes for each in own), record.spec.disk_mb * MIB
    if len(own) >= MAX_CHECKPOINTS:
        what = f"it has taken {MAX_CHECKPOINTS} checkpoints"
    elif size >= limit:
        what = f"its own checkpoints take {format_size(size)}, and its disk_mb allows {format_size(limit)}"
    else:
        return
    raise LimitError(f"{what}; delete some from outside the sandbox", code="too_many_checkpoints")


class GuestCheckpoints(Feature):
    async def start(self) -> None:
        self.host.guest_methods["checkpoint"] = self._checkpoint

    async def _checkpoint(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        key, name = stream.params.get("key"), stream.params.get("name")
        if not isinstance(key, str) or not key.isalnum() or len(key) > 64 or not isinstance(name, str | None):
            raise InvalidError("a checkpoint takes a key and, if you like, a name")

        async def work(receipt: Receipt[CheckpointRecord]) -> CheckpointRecord:
            async with self.host.locks[f"checkpoint/{record.id}"]:
                _refuse_too_many(record, await history.of(self.host, record))
                checked = None if name is None else check_name(name)
                return await history.checkpoint(
                    self.host, record.id, name=checked, kind=CheckpointKind.GUEST, receipt=receipt
                )

        made = await self.host.receipts.once(
            record.project_id, f"guest:{key}", "checkpoint", CheckpointRecord, work
        )
        return {"id": made.id, "name": made.name}

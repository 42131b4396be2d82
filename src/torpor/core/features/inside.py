"""`torpor checkpoint`, as the guest calls it."""

from __future__ import annotations

from typing import Any

from torpor.channel import Stream
from torpor.core import history
from torpor.core.feature import Feature
from torpor.core.receipts import Receipt
from torpor.errors import InvalidError, LimitError
from torpor.records.checkpoints import CheckpointRecord, Kind
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import check_name

MAX_CHECKPOINTS = 100  # so that a guest cannot fill the host's disk


class Inside(Feature):
    async def start(self) -> None:
        self.host.guest_methods["checkpoint"] = self._checkpoint

    async def _checkpoint(self, record: SandboxRecord, stream: Stream) -> dict[str, Any]:
        key, name = stream.params.get("key"), stream.params.get("name")
        if not isinstance(key, str) or not key.isalnum() or len(key) > 64 or not isinstance(name, str | None):
            raise InvalidError("a checkpoint takes a key and, if you like, a name")

        async def work(receipt: Receipt[CheckpointRecord]) -> CheckpointRecord:
            with self.host.slots.kept(f"checkpoint/{record.id}") as turn:
                async with turn.lock:
                    mine = [
                        each for each in await history.of(self.host, record) if each.sandbox_id == record.id
                    ]
                    if sum(each.kind is Kind.MANUAL for each in mine) >= MAX_CHECKPOINTS:
                        message = (
                            f"it has {MAX_CHECKPOINTS} checkpoints; delete some from outside the sandbox"
                        )
                        raise LimitError(message, code="too_many_checkpoints")
                    checked = None if name is None else check_name(name)
                    return await history.checkpoint(self.host, record.id, name=checked, receipt=receipt)

        made = await self.host.receipts.once(
            record.project_id, f"guest:{key}", "checkpoint", CheckpointRecord, work
        )
        return {"id": made.id, "name": made.name}

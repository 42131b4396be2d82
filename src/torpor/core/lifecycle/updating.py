"""Changing a sandbox's name, labels and settings. It wakes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torpor.core.host import Host, operation
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import attaching, launching
from torpor.core.lifecycle.attaching import locked_for
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.moves import Move
from torpor.core.slots import Slot
from torpor.records.sandboxes import SandboxFields, SandboxRecord, State
from torpor.records.spec import Spec


@operation
async def update(
    host: Host,
    sandbox_id: str,
    fields: Mapping[str, Any],
    *,
    amend: Callable[[Spec], Spec] = lambda spec: spec,
    event: str = "updated",
    receipt: Receipt[SandboxRecord] = no_receipt,
) -> SandboxRecord:
    """Update `name`, `labels`, `ttl` and fields of `Spec`, from `fields`.

    `amend` changes the spec further.
    """
    async with locked_for(host, sandbox_id, Move.UPDATE) as slot:
        values: SandboxFields = {}
        if "name" in fields:
            values["name"] = fields["name"]
        if "labels" in fields:
            values["labels"] = fields["labels"]
        if "ttl" in fields:
            values["expires_at"] = None if fields["ttl"] is None else host.clock.now() + fields["ttl"]
        spec = amend(slot.record.spec.changed(**{k: v for k, v in fields.items() if k in Spec.model_fields}))
        if "memory_mb" in fields and slot.record.state is not State.STOPPED:
            slot.record.build.require_room(spec)
        values["spec"] = spec
        data = {key: sorted(value) if key == "env" else value for key, value in fields.items()}
        await commit(host, Change(slot, event, data, **values), receipt=receipt)
        await _tell(host, slot)
        return slot.record


@operation
async def reconfigure(host: Host, sandbox_id: str) -> None:
    """Send the guest agent its configuration again. A resting sandbox gets it when it wakes."""
    async with host.slots.locked(sandbox_id) as slot:
        await attaching.reconcile(host, slot)
        await _tell(host, slot)


async def _tell(host: Host, slot: Slot) -> None:
    if slot.guest is not None and slot.record.state is State.RUNNING:
        with launching.fail_streams_on_exit(slot.guest):
            await slot.guest.tell(await launching.config_of(host, slot.record))

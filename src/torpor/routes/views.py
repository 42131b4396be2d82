"""How sandboxes and checkpoints look in replies."""

from __future__ import annotations

from pydantic import BaseModel, Field

from torpor.core.host import Host
from torpor.records.checkpoints import CheckpointRecord, Kind
from torpor.records.sandboxes import SandboxRecord, State, Tier


class SandboxView(BaseModel):
    id: str
    name: str | None
    state: State
    tier: Tier | None
    saved: bool
    reason: str | None
    awake_because: str | None
    host: str
    runtime: str
    warning: str | None
    image: str
    cpus: float
    memory_mb: int
    disk_mb: int
    env: dict[str, str]
    labels: dict[str, str]
    egress: list[str] | None
    unlisted: str
    secrets: list[str]
    volumes: dict[str, str]
    idle_timeout: float | None
    recover: bool
    instance_id: str | None
    checkpoint_id: str | None
    source_id: str | None
    created_at: float
    changed_at: float
    expires_at: float | None
    wake_at: float | None
    files_saved_at: float | None


def sandbox_view(host: Host, record: SandboxRecord) -> SandboxView:
    slot = host.slots.get(record.id) if record.state is State.RUNNING else None
    reasons = [reason for feature in host.features for reason in feature.awake_because(slot)] if slot else []
    warnings = [record.warning, host.runtime(record.build.runtime).warning(record.build.variant)]
    warnings += (warning for feature in host.features for warning in feature.warnings(record))
    warning = "; ".join(filter(None, warnings)) or None
    return SandboxView.model_validate(
        vars(record) | vars(record.spec) | {"awake_because": "; ".join(reasons) or None, "warning": warning}
    )


class CheckpointView(BaseModel):
    id: str
    sandbox_id: str
    parent_id: str | None
    name: str | None
    kind: Kind
    by_guest: bool = Field(description="The guest took it itself, so it ends with its sandbox.")
    memory: bool
    tier: Tier
    size_bytes: int
    created_at: float


def checkpoint_view(record: CheckpointRecord) -> CheckpointView:
    by_guest = record.kind is Kind.GUEST
    shown = {"kind": Kind.MANUAL if by_guest else record.kind, "by_guest": by_guest}
    return CheckpointView.model_validate(vars(record) | shown)

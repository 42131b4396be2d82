"""How sandboxes and checkpoints look in replies."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from torpor.core import permissions
from torpor.core.host import Host
from torpor.core.lifecycle import updating
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import WITH_MEMORY, SandboxRecord, State, Tier

ByAgent = Annotated[bool, Field(description="An agent key made it, so agent keys may replace or delete it.")]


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
    env: dict[str, str] = Field(
        description="Each value is `[hidden]` for a key that may not use the sandbox."
    )
    labels: dict[str, str]
    egress: list[str] | None
    unlisted: str
    secrets: list[str]
    volumes: dict[str, str]
    mounts: dict[str, str]
    idle_timeout: float | None
    freeze_waiting: bool | None
    recover: bool
    pending: list[str] = Field(description="The settings above that take full effect only at the next start.")
    instance_id: str | None
    checkpoint_id: str | None
    source_id: str | None
    created_at: float
    changed_at: float
    expires_at: float | None
    wake_at: float | None
    files_saved_at: float | None
    group_id: str | None
    alias: str | None = None
    aliases: list[str] = []
    ports: list[int] | None = None
    by_agent: ByAgent


def sandbox_view(host: Host, record: SandboxRecord) -> SandboxView:
    slot = host.slots.get(record.id) if record.state is State.RUNNING else None
    reasons = [reason for feature in host.features for reason in feature.awake_because(slot)] if slot else []
    runtime = host.runtime(record.build.runtime)
    warnings = [record.warning, runtime.warning(record.build.variant)]
    warnings += (warning for feature in host.features for warning in feature.warnings(record))
    warnings.append(runtime.flaws(record.build.version) if record.state in WITH_MEMORY else None)
    warning = "; ".join(filter(None, warnings)) or None
    shown = {"awake_because": "; ".join(reasons) or None, "warning": warning}
    hidden = {} if permissions.may_read_env(record) else dict.fromkeys(record.spec.env, permissions.HIDDEN)
    own = {"env": record.spec.env | hidden, "by_agent": record.agent_id is not None}
    settings = vars(record.spec.settled()) | {"pending": updating.waiting(record)}
    place = vars(record.member) if record.member else {}
    return SandboxView.model_validate(vars(record) | place | settings | shown | own)


class CheckpointView(BaseModel):
    id: str
    sandbox_id: str
    parent_id: str | None
    name: str | None
    kind: CheckpointKind
    by_guest: bool = Field(description="The guest took it itself, so it ends with its sandbox.")
    by_agent: ByAgent
    memory: bool
    tier: Tier
    size_bytes: int = Field(description="The size of all that it restores.")
    added_bytes: int = Field(description="What its save wrote. It shares the rest with earlier checkpoints.")
    created_at: float


def checkpoint_view(record: CheckpointRecord) -> CheckpointView:
    by_guest = record.kind is CheckpointKind.GUEST
    shown = {"kind": CheckpointKind.MANUAL if by_guest else record.kind, "by_guest": by_guest}
    return CheckpointView.model_validate(vars(record) | shown | {"by_agent": record.agent_id is not None})

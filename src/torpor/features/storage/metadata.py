"""What an export or the archive says about a checkpoint, beside its files."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from torpor.core.builds import image_of
from torpor.core.host import Host
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Cpus, DiskMb, Env, GuestBuild, Labels, MemoryMb, Name, Seconds, Spec

CHECKPOINT = "checkpoint"  # the label of its own folder; an artifact's label is its digest

_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _SpecLimits(BaseModel):
    cpus: Cpus
    memory_mb: MemoryMb
    disk_mb: DiskMb
    env: Env
    secrets: list[Name] = Field(max_length=64)
    idle_timeout: Seconds | None


class _BuildLimits(BaseModel):
    program: _Digest
    image: _Digest
    interpreter: _Digest
    agent: _Digest
    cores: int = Field(ge=1, le=1024)
    disk_mb: DiskMb


class CheckpointMetadata(BaseModel):
    """The description of a checkpoint in an export or the archive.

    Anyone may have written one, so it is held to the limits of a request. Secrets appear by name alone.
    """

    sandbox_id: Name
    name: Name | None
    labels: Labels
    spec: Spec
    build: GuestBuild
    manifest: str  # the text of `manifest.json`, so that a host can refuse before it takes any file

    @field_validator("spec")
    @classmethod
    def _spec_within_limits(cls, spec: Spec) -> Spec:
        _SpecLimits.model_validate(spec.model_dump())
        return spec

    @field_validator("build")
    @classmethod
    def _build_within_limits(cls, build: GuestBuild) -> GuestBuild:
        _BuildLimits.model_validate(build.model_dump())
        image_of(build)
        return build


def describe(checkpoint: CheckpointRecord, sandbox: SandboxRecord | None, manifest: str) -> dict[str, Any]:
    return CheckpointMetadata.model_construct(
        sandbox_id=sandbox.id if sandbox else checkpoint.sandbox_id,
        name=sandbox.name if sandbox else None,
        labels=sandbox.labels if sandbox else {},
        spec=sandbox.spec if sandbox else checkpoint.spec,
        build=checkpoint.build,
        manifest=manifest,
    ).model_dump()


class Rows(BaseModel):
    """The records of a checkpoint in the archive, and of its sandbox when it was put there, for a repair."""

    checkpoint: CheckpointRecord
    sandbox: SandboxRecord | None


def for_archive(checkpoint: CheckpointRecord, owner: SandboxRecord | None, manifest: str) -> dict[str, Any]:
    rows = Rows(checkpoint=checkpoint, sandbox=owner).model_dump(mode="json")
    return describe(checkpoint, None, manifest) | {"rows": rows}


async def artifacts_of(host: Host, checkpoint: CheckpointRecord) -> dict[str, Path]:
    """The paths of the artifacts that a checkpoint needs, by digest, each one verified."""
    await host.builds.launch(checkpoint.project_id, checkpoint.build, checkpoint.spec.memory_mb, [])
    return {digest: host.artifacts.path(digest) for digest in needs(checkpoint.build, checkpoint.memory)}


def needs(build: GuestBuild, memory: bool) -> set[str]:
    """The digests of the artifacts that a checkpoint needs. Files alone need only their image."""
    return set(build.digests.values()) if memory else {build.image}

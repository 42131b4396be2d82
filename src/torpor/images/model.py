"""What the rest of the daemon knows of an image."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field


class ImageInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    digest: str
    env: dict[str, str] = {}
    workdir: str | None = None
    user: str | None = None
    start: str | list[str] | None = None  # of a warm image: run once, and captured in the booted checkpoint
    start_env: dict[str, str] = {}  # for `start` and `ready` alone
    ready: str | list[str] | None = None
    ready_timeout: float = 120
    attempt_timeout: float | None = None  # for one run of `ready`
    egress: list[str] | None = None  # what `start` may reach until it is ready
    checkpoint_id: str | None = Field(default=None, exclude=True)  # the files that a commit put over `digest`

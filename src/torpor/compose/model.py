"""A Compose project as Torpor runs it. Each `place` names a line of the file, for errors."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Literal

STARTED, HEALTHY, COMPLETED = "service_started", "service_healthy", "service_completed_successfully"
Restart = Literal["always", "on-failure", "never"]


@dataclasses.dataclass
class Build:
    dockerfile: Path
    context: Path
    args: dict[str, str]
    target: str | None
    secrets: dict[str, bytes]
    cache: bool
    pull: bool


@dataclasses.dataclass
class Port:
    place: str = dataclasses.field(repr=False)
    port: int
    host_port: int | None
    public: bool
    tcp: bool


@dataclasses.dataclass
class Mount:
    place: str = dataclasses.field(repr=False)
    source: Path
    writable: bool


@dataclasses.dataclass
class Storage:
    """What a service has at paths of its own. Each dict's keys are those paths."""

    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # named volumes, on its own disk
    scratch: list[str] = dataclasses.field(default_factory=list)  # anonymous volumes and tmpfs
    volumes: dict[str, str] = dataclasses.field(default_factory=dict)  # external ones, which are Torpor's
    mounts: dict[str, Mount] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)  # secrets and configs


@dataclasses.dataclass
class Service:
    name: str
    place: str = dataclasses.field(repr=False)
    image: str | None
    build: Build | None
    platform: str | None
    pull: bool
    entrypoint: list[str] | None  # None leaves the image's, here and below
    command: list[str] | None
    user: str | None
    working_dir: str | None
    stop_signal: str | None
    stop_seconds: float
    health: dict[str, Any]  # the fields of `HealthCheck` that replace the image's
    restart: Restart
    tty: bool
    keeps_stdin: bool
    env: dict[str, str]
    labels: dict[str, str]
    limits: dict[str, Any]  # arguments of `create`
    is_offline: bool
    aliases: list[str]
    depends_on: dict[str, str]  # the condition of each
    ports: list[Port]
    storage: Storage


@dataclasses.dataclass
class Project:
    name: str
    services: list[Service]  # each after those that it depends on

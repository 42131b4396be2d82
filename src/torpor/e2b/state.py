"""The state of the E2B API that is kept in memory, and lost when the daemon stops. Each part is bounded."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from torpor.errors import TorporError
from torpor.features.files.guest_files import FileEvent


@dataclass
class Watcher:
    """A watch that its client polls."""

    user: str | None
    with_entries: bool
    events: list[FileEvent] = field(default_factory=list)
    failure: TorporError | None = None
    task: asyncio.Task[None] | None = None


@dataclass
class Build:
    project_id: str
    name: str
    tags: list[str]
    size: dict[str, float]
    agent_id: str | None  # the agent key that began it; no other may run it or read its log
    status: str = "waiting"
    log: list[dict[str, str]] = field(default_factory=list)
    reason: dict[str, str] | None = None


@dataclass
class Memory:
    watchers: dict[str, dict[str, Watcher]] = field(default_factory=dict)  # by sandbox, and then by id
    builds: dict[str, Build] = field(default_factory=dict)
    samples: dict[str, deque[dict[str, Any]]] = field(default_factory=dict)  # metrics, by sandbox
    pruned_at: float = 0


async def _memory(request: Request) -> Memory:
    memory: Memory = request.app.state.memory
    return memory


Remembered = Annotated[Memory, Depends(_memory)]

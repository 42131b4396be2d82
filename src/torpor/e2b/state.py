"""The state of the E2B API that is kept in memory, and lost when the daemon stops. Each part is bounded."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from torpor.core import principal
from torpor.errors import TorporError
from torpor.features.files.guest_files import FileEvent


@dataclass
class PolledWatch:
    """A watch that its client polls."""

    user: str | None
    with_entries: bool
    events: list[FileEvent] = field(default_factory=list)
    failure: TorporError | None = None
    task: asyncio.Task[None] | None = None


@dataclass
class TemplateBuild:
    project_id: str
    name: str
    tags: list[str]
    size: dict[str, float]
    agent_id: str | None  # the agent key that began it; no other may run it or read its log
    status: str = "waiting"
    log: list[dict[str, str]] = field(default_factory=list)
    reason: dict[str, str] | None = None


@dataclass
class E2bState:
    watchers: dict[str, dict[str, PolledWatch]] = field(default_factory=dict)  # by sandbox, and then by id
    builds: dict[str, TemplateBuild] = field(default_factory=dict)
    samples: dict[str, deque[dict[str, Any]]] = field(default_factory=dict)  # metrics, by sandbox
    pruned_at: float = 0

    def builds_of(self, project_id: str, name: str | None = None) -> dict[str, TemplateBuild]:
        """The builds that the current caller may see, by id: all of them, or those of one template."""
        return {
            build_id: build
            for build_id, build in self.builds.items()
            if build.project_id == project_id
            and name in (None, build.name)
            and principal.agent_id() in (None, build.agent_id)
        }


async def _state(request: Request) -> E2bState:
    e2b_state: E2bState = request.app.state.e2b
    return e2b_state


SharedState = Annotated[E2bState, Depends(_state)]

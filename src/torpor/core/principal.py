"""Who is acting."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from dataclasses import dataclass

DEFAULT_PROJECT = "default"
RESERVED_NAMES = ("local", "daemon", "guest")  # actors that are no key


class Role(enum.StrEnum):
    ADMIN = "admin"
    AGENT = "agent"
    REVIEWER = "reviewer"


@dataclass(frozen=True)
class Principal:
    project_id: str
    role: Role
    name: str  # what the events show as the actor
    key_id: str | None = None
    # What an agent may give a sandbox. No ceiling stands for the public internet.
    egress: tuple[str, ...] | None = None
    secrets: tuple[str, ...] = ()


LOCAL = Principal(DEFAULT_PROJECT, Role.ADMIN, "local")

# The caller whose request is being served. None while the daemon acts by itself.
current: ContextVar[Principal | None] = ContextVar("principal", default=None)

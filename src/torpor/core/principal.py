"""The caller of the present request, and the checks on what an agent key may touch."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from dataclasses import dataclass

from torpor.core.ids import is_recovered_name
from torpor.errors import ForbiddenError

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


def agent() -> Principal | None:
    """The caller, if it is an agent key or an admin that acts as one."""
    who = current.get()
    return who if who is not None and who.role is Role.AGENT and who.name != "guest" else None


def agent_id() -> str | None:
    """The `agent_id` to record for something that the caller makes. None if the caller is no agent."""
    return (who.key_id or LOCAL.name) if (who := agent()) else None


def require_agent_made(made_by: str | None, what: str, verb: str) -> None:
    """Refuse an agent key that would replace or delete what an admin made, whose `made_by` is None."""
    if made_by is None and agent():
        raise ForbiddenError(f"an admin made {what}, so an agent key may not {verb} it; ask an admin")


def require_known_project(name: str | None, kind: str) -> None:
    """Refuse an agent key the use of what a repair found with no record: it may be another project's."""
    if is_recovered_name(name) and agent():
        raise ForbiddenError(
            f"the {kind} {name} may be another project's, so an agent key may not use it; "
            "ask an admin to rename or copy it"
        )

"""The agent key that made each sandbox, checkpoint, volume and listener.

For those that exist, the trail tells. What it does not show to be an agent's counts as an admin's.
"""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "agents"
down_revision = "spine"
depends_on = ("keys", "listeners", "volumes")

_events = sa.table(
    "events", *map(sa.column, ("id", "project_id", "sandbox_id", "kind", "actor")), sa.column("data", sa.JSON)
)
# For each event: the table of what it made, and the columns that identify that.
_MADE: dict[str, tuple[str, Callable[[sa.Row[Any]], dict[str, Any]]]] = {
    "created": ("sandboxes", lambda event: {"id": event.sandbox_id}),
    "checkpointed": ("checkpoints", lambda event: {"id": event.data.get("checkpoint")}),
    "volume_created": ("volumes", lambda event: {"name": event.data.get("volume")}),
    "listener_opened": (
        "listeners",
        lambda event: {"sandbox_id": event.sandbox_id, **{k: event.data.get(k) for k in ("port", "tcp")}},
    ),
}


def agents_by_actor(connection: sa.Connection) -> Callable[[str, str], str | None]:
    """A function from a project and an event's actor to the agent key that it was, if it was one."""
    keys: dict[tuple[str, str], list[sa.Row[Any]]] = {}
    query = "SELECT id, project_id, name, role FROM api_keys WHERE session_of IS NULL ORDER BY created_at"
    for key in connection.execute(sa.text(query)):
        keys.setdefault((key.project_id, key.name), []).append(key)

    def agent_of(project_id: str, actor: str) -> str | None:
        name, acts_as_agent, _ = actor.partition(" as ")  # as in "local as mcp"
        named = keys.get((project_id, name), [])
        if acts_as_agent or {key.role for key in named} == {"agent"}:
            return named[-1].id if named else "local"
        return None

    return agent_of


def upgrade() -> None:
    for table, _ in _MADE.values():
        op.add_column(table, sa.Column("agent_id", sa.String))
    agent_of = agents_by_actor(connection := op.get_bind())
    for kind, (table, identify) in _MADE.items():
        events = connection.execute(_events.select().where(_events.c.kind == kind).order_by(_events.c.id))
        # A name may have been used again, and then the last event counts.
        makers = {
            (("project_id", event.project_id), *identify(event).items()): agent_of(
                event.project_id, event.actor
            )
            for event in events
        }
        for identity, agent_id in makers.items():
            if agent_id is not None:
                row = [sa.column(name) == value for name, value in identity]
                connection.execute(
                    sa.table(table, sa.column("agent_id")).update().where(*row).values(agent_id=agent_id)
                )
    op.execute(
        "UPDATE checkpoints SET agent_id = (SELECT agent_id FROM sandboxes"
        " WHERE sandboxes.id = checkpoints.sandbox_id) WHERE kind != 'manual'"
    )

"""The agent key that made each image. What the trail does not show to be an agent's counts as an admin's."""

import sqlalchemy as sa
from alembic import op

from torpor.records.migrations.versions.agents import agents_by_actor

revision = "image_makers"
down_revision = "images"
depends_on = "keys"

_BUILT_IN = "code-interpreter"  # its first user stands in the trail as its maker
_events = sa.table(
    "events", *map(sa.column, ("id", "project_id", "kind", "actor")), sa.column("data", sa.JSON)
)
_images = sa.table("images", sa.column("project_id"), sa.column("name"), sa.column("description", sa.JSON))


def upgrade() -> None:
    agent_of = agents_by_actor(connection := op.get_bind())
    built = connection.execute(_events.select().where(_events.c.kind == "image_built").order_by(_events.c.id))
    actors = {(event.project_id, event.data["image"]): event.actor for event in built}
    for project_id, name, description in connection.execute(_images.select()).all():
        if name != _BUILT_IN and (agent_id := agent_of(project_id, actors.get((project_id, name), ""))):
            row = _images.update().where(_images.c.project_id == project_id, _images.c.name == name)
            connection.execute(row.values(description=description | {"agent_id": agent_id}))

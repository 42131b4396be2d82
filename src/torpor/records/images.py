"""The catalogue: which file and settings each of a project's image names stands for."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "images",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("digest", sa.String, nullable=False),
    sa.Column("description", sa.JSON, nullable=False),
)
CHECKPOINT = table.c.description["checkpoint_id"].as_string()  # of an image that was committed


def put(connection: sa.Connection, project_id: str, description: dict[str, Any]) -> None:
    name, digest = description["name"], description["digest"]
    connection.execute(table.delete().where(table.c.project_id == project_id, table.c.name == name))
    row = {"project_id": project_id, "name": name, "digest": digest}
    connection.execute(table.insert(), row | {"description": description})


def digests(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(table.c.digest)))


def is_committed_as(connection: sa.Connection, checkpoint_id: str) -> bool:
    """Whether the catalogue names this checkpoint as an image's files."""
    return bool(connection.scalar(sa.select(sa.exists().where(checkpoint_id == CHECKPOINT))))

"""Stored bytes over time, and finding events by kind."""

import sqlalchemy as sa
from alembic import op

revision = "usage"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "released_bytes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False, index=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Index("ix_released_bytes_project", "project_id", "ended_at"),
    )
    op.create_index("ix_events_kind", "events", ["project_id", "kind", "id"])

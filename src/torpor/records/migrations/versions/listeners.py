"""Listeners."""

import sqlalchemy as sa
from alembic import op

revision = "listeners"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "listeners",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False),
        sa.Column("port", sa.Integer, nullable=False),
        sa.Column("tcp", sa.Boolean, nullable=False),
        sa.Column("public", sa.Boolean, nullable=False),
        sa.Column("host_header", sa.String),
        sa.Column("address", sa.String, nullable=False),
        sa.Column("host_port", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Index("ix_listeners_port", "sandbox_id", "port", "tcp", unique=True),
    )

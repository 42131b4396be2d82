"""Volumes and the claims on them."""

import sqlalchemy as sa
from alembic import op

revision = "volumes"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "volumes",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("host", sa.String, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Index("ix_volumes_name", "project_id", "name", unique=True),
    )
    op.create_table(
        "volume_claims",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("volume_id", sa.String, primary_key=True, index=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("access", sa.String, nullable=False),
    )
    op.create_table(
        "deleted_volumes",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
    )

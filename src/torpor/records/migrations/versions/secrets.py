"""Secrets."""

import sqlalchemy as sa
from alembic import op

revision = "secrets"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "secrets",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("hosts", sa.JSON, nullable=False),
        sa.Column("header", sa.String, nullable=False),
        sa.Column("basic_user", sa.String),
        sa.Column("env", sa.String),
        sa.Column("placeholder", sa.String, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
    )

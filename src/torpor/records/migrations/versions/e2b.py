"""What E2B's API remembers."""

import sqlalchemy as sa
from alembic import op

revision = "e2b"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "e2b_notes",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("data", sa.JSON, nullable=False),
    )
    op.create_table(
        "e2b_holders",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("key_id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
    )

"""The catalogue of images."""

import sqlalchemy as sa
from alembic import op

revision = "images"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "images",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("digest", sa.String, nullable=False),
        sa.Column("description", sa.JSON, nullable=False),
    )

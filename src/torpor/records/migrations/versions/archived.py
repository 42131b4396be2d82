"""Which checkpoints have a copy in the archive."""

import sqlalchemy as sa
from alembic import op

revision = "archived"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "archived",
        sa.Column("checkpoint_id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("copy", sa.String, nullable=False, index=True),
        sa.Column("since", sa.Double, nullable=False),
    )

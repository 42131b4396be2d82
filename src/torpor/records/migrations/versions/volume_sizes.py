"""A size for each volume. Those that exist have none, and so no limit."""

import sqlalchemy as sa
from alembic import op

revision = "volume_sizes"
down_revision = "volumes"


def upgrade() -> None:
    op.add_column("volumes", sa.Column("size_mb", sa.Integer))

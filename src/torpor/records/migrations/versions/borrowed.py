"""Manifests in the archive that a repair has found, and that another home may own."""

import sqlalchemy as sa
from alembic import op

revision = "borrowed"
down_revision = "archived"


def upgrade() -> None:
    op.add_column("archived", sa.Column("borrowed", sa.Boolean))

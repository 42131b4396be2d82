"""Whether a sandbox sleeps only so that a daemon can run it again. Until now, `wake_at = 0` meant that."""

import sqlalchemy as sa
from alembic import op

revision = "migrating"
down_revision = "spine"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("migrating", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute("UPDATE sandboxes SET migrating = true WHERE state = 'sleeping' AND wake_at = 0")

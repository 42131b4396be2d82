"""When a webhook's receiver may next be sent a message."""

import sqlalchemy as sa
from alembic import op

revision = "webhook_gates"
down_revision = "approvals"


def upgrade() -> None:
    op.create_table(
        "webhook_gates",
        sa.Column("receiver", sa.String, primary_key=True),
        sa.Column("opens_at", sa.Double, nullable=False),
    )

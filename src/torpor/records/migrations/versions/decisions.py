"""An approval's action as it was written, and the history of approvals in the order of their ends."""

import sqlalchemy as sa
from alembic import op

revision = "decisions"
down_revision = "webhook_gates"


def upgrade() -> None:
    op.add_column("approvals", sa.Column("action_text", sa.Text))
    op.execute(
        "UPDATE approvals SET decided_at = created_at WHERE decided_at IS NULL AND status != 'pending'"
    )
    op.create_index("ix_approvals_decided", "approvals", ["project_id", "decided_at", "number"])

"""A sandbox's newest saved files, and what its user must know about the ones that it started with."""

import sqlalchemy as sa
from alembic import op

revision = "autosave"
down_revision = "spine"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("autosave_id", sa.String))
    op.add_column("sandboxes", sa.Column("files_saved_at", sa.Double))
    op.add_column("sandboxes", sa.Column("warning", sa.Text))
    op.execute(
        "UPDATE sandboxes SET files_saved_at = (SELECT created_at FROM checkpoints"
        " WHERE checkpoints.id = sandboxes.checkpoint_id AND checkpoints.sandbox_id = sandboxes.id)"
    )

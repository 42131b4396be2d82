"""Whether a sandbox's `wake_at` is Torpor's own, for an unfinished job."""

import sqlalchemy as sa
from alembic import op

revision = "job_wakes"
down_revision = "parts"


def upgrade() -> None:
    column = sa.Column("wakes_for_job", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("sandboxes", column)

"""Groups, their checkpoints, and each sandbox's place in one."""

import sqlalchemy as sa
from alembic import op

from torpor.records.schema import Serial

revision = "groups"
down_revision = "job_wakes"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("group_id", sa.String))
    op.add_column("sandboxes", sa.Column("member", sa.JSON))
    op.create_index("ix_sandboxes_group_id", "sandboxes", ["group_id"])
    op.create_table(
        "groups",
        sa.Column("number", Serial, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("name", sa.String),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("source_id", sa.String),
        sa.Column("agent_id", sa.String),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("terminated_at", sa.Double),
        sa.Index("ix_groups_name", "project_id", "name", unique=True),
    )
    op.create_table(
        "group_checkpoints",
        sa.Column("number", Serial, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("group_id", sa.String, nullable=False, index=True),
        sa.Column("name", sa.String),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("members", sa.JSON, nullable=False),
        sa.Column("agent_id", sa.String),
        sa.Column("created_at", sa.Double, nullable=False),
    )

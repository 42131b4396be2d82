"""The bytes that checkpoints share. Each of those that exist is one part of its own."""

import sqlalchemy as sa
from alembic import op

revision = "parts"
down_revision = "spine"


def upgrade() -> None:
    for name in ("added_bytes", "held_bytes"):
        op.add_column("checkpoints", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("checkpoints", sa.Column("held_since", sa.Double))
    op.execute("UPDATE checkpoints SET added_bytes = size_bytes, held_bytes = size_bytes")
    op.create_table(
        "checkpoint_parts",
        sa.Column("checkpoint_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Index("ix_checkpoint_parts_name", "project_id", "name", "number"),
    )
    op.execute("INSERT INTO checkpoint_parts SELECT id, id, project_id, number, size_bytes FROM checkpoints")

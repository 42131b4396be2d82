"""Sandboxes, checkpoints, events, intervals and receipts."""

import sqlalchemy as sa
from alembic import op

revision = "spine"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "sandboxes",
        sa.Column("number", _SERIAL, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("name", sa.String),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("tier", sa.String),
        sa.Column("saved", sa.Boolean, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("host", sa.String, nullable=False),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("generation", sa.BigInteger, nullable=False),
        sa.Column("instance_id", sa.String),
        sa.Column("checkpoint_id", sa.String, index=True),
        sa.Column("source_id", sa.String),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("build", sa.JSON, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, index=True),
        sa.Column("sink_at", sa.Double, index=True),
        sa.Column("wake_at", sa.Double, index=True),
        sa.Index("ix_sandboxes_name", "project_id", "name"),
        sa.Index("ix_sandboxes_state", "state", "tier"),
    )
    op.create_table(
        "labels",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("value", sa.String, nullable=False),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Index("ix_labels_value", "project_id", "key", "value"),
    )
    op.create_table(
        "checkpoints",
        sa.Column("number", _SERIAL, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False, index=True),
        sa.Column("parent_id", sa.String, index=True),
        sa.Column("name", sa.String),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("memory", sa.Boolean, nullable=False),
        sa.Column("tier", sa.String, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("digest", sa.String, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("build", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Index("ix_checkpoints_name", "project_id", "name"),
    )
    op.create_table(
        "events",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("actor", sa.String, nullable=False),
        sa.Column("data", sa.JSON, nullable=False),
        sa.Index("ix_events_sandbox", "sandbox_id", "id"),
        sa.Index("ix_events_project", "project_id", "id"),
    )
    op.create_table(
        "intervals",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("cpus", sa.Double, nullable=False),
        sa.Column("memory_mb", sa.Integer, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("boot_id", sa.String, nullable=False),
        sa.Column("started_steady", sa.Double, nullable=False),
        sa.Column("is_open", sa.Boolean, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("frozen_seconds", sa.Double, nullable=False),
        sa.Column("cpu_seconds", sa.Double, nullable=False),
        sa.Column("cpu_mark", sa.Double),
        sa.Index("ix_intervals_sandbox", "sandbox_id", "is_open"),
        sa.Index("ix_intervals_project", "project_id", "started_at"),
    )
    op.create_table(
        "receipts",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("fingerprint", sa.String, nullable=False),
        sa.Column("answer", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
    )

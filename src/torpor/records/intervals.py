"""One row for each stretch of time that a sandbox spent in one state at one size."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.records.schema import Serial, metadata

table = sa.Table(
    "intervals",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("cpus", sa.Double, nullable=False),
    sa.Column("memory_mb", sa.Integer, nullable=False),
    sa.Column("started_at", sa.Double, nullable=False),
    # The length comes from the steady clock, which no one can step, for as long as the host stays up.
    sa.Column("boot_id", sa.String, nullable=False),
    sa.Column("started_steady", sa.Double, nullable=False),
    sa.Column("is_open", sa.Boolean, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),  # while open: as far as last seen
    sa.Column("frozen_seconds", sa.Double, nullable=False),
    sa.Column("cpu_seconds", sa.Double, nullable=False),
    sa.Column("cpu_mark", sa.Double),  # the instance's CPU counter when `cpu_seconds` was last added to
    sa.Index("ix_intervals_sandbox", "sandbox_id", "is_open"),
    sa.Index("ix_intervals_project", "project_id", "started_at"),
)

# What checkpoints held before they went or inherited more, so that the time for which it was stored counts.
released = sa.Table(
    "released_bytes",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False, index=True),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("ended_at", sa.Double, nullable=False),
    sa.Index("ix_released_bytes_project", "project_id", "ended_at"),
)

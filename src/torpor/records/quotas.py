"""The most that a project may have. Null leaves it to the daemon's settings."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "quotas",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("running", sa.BigInteger),
    sa.Column("memory_bytes", sa.BigInteger),
    sa.Column("stored_bytes", sa.BigInteger),
)

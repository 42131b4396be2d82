"""The answers to calls that carried an idempotency key."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "receipts",
    metadata,
    sa.Column("project_id", sa.String, primary_key=True),
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("fingerprint", sa.String, nullable=False),
    sa.Column("answer", sa.JSON, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
)

"""Each sandbox's processes and their last output, as they were when it last went to rest."""

from __future__ import annotations

import sqlalchemy as sa

from torpor.records.schema import metadata

table = sa.Table(
    "glimpses",
    metadata,
    sa.Column("sandbox_id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("glimpse", sa.JSON, nullable=False),
)

"""The journal of calls, and of requests to the outside."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "journal"
down_revision = "spine"


def _common() -> list[sa.Column[Any]]:
    return [
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False, index=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("id", sa.String, nullable=False, index=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("body", sa.LargeBinary),
        sa.Column("body_file", sa.String),
    ]


def upgrade() -> None:
    op.create_table(
        "journal",
        *_common(),
        sa.Column("step", sa.String, nullable=False),
        sa.Column("data", sa.JSON, nullable=False),
    )
    op.create_table(
        "effects",
        *_common(),
        sa.Column("host", sa.String, nullable=False),
        sa.Column("fingerprint", sa.String, nullable=False, index=True),
        sa.Column("key", sa.String, index=True),
        sa.Column("keyed", sa.Boolean, nullable=False),
        sa.Column("ticket", sa.String, index=True),
        sa.Column("use", sa.String, nullable=False),
        sa.Column("outcome", sa.JSON),
    )

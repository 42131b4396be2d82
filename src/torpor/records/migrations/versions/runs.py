"""How many transactions each run of a daemon has committed."""

import sqlalchemy as sa
from alembic import op

revision = "runs"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("commits", sa.BigInteger, nullable=False),
    )

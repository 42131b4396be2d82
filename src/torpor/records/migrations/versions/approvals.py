"""Approvals, the webhook outbox and glimpses."""

import sqlalchemy as sa
from alembic import op

revision = "approvals"
down_revision = "spine"


def upgrade() -> None:
    op.create_table(
        "approvals",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        *(
            sa.Column(name, sa.String, nullable=False)
            for name in ("project_id", "sandbox_id", "kind", "status")
        ),
        sa.Column("question", sa.Text, nullable=False),
        *(sa.Column(name, sa.JSON) for name in ("action", "command", "allow", "guards")),
        *(sa.Column(name, sa.Text) for name in ("cwd", "key", "comment", "reason")),
        *(sa.Column(name, sa.String) for name in ("binding", "asked_by", "decided_by", "delivered_to")),
        *(sa.Column(name, sa.String) for name in ("checkpoint_id", "previous_id", "from_sandbox_id")),
        sa.Column("asker", sa.String, index=True),
        *(
            sa.Column(name, sa.Boolean, nullable=False)
            for name in ("may_have_run", "always", "unchecked", "undone")
        ),
        sa.Column("generation", sa.BigInteger),
        sa.Column("exit_code", sa.Integer),
        *(
            sa.Column(f"{name}_at", sa.Double)
            for name in ("created", "expires", "decided", "delivered", "finished")
        ),
        sa.Column("open_until", sa.Double),
        sa.Column("due_at", sa.Double, index=True),
        sa.Index("ix_approvals_sandbox", "sandbox_id", "status"),
        sa.Index("ix_approvals_project", "project_id", "status", "number"),
    )
    op.create_table(
        "approval_exhibits",
        sa.Column("approval_id", sa.String, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "outbox",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("message", sa.JSON, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "glimpses",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("glimpse", sa.JSON, nullable=False),
    )

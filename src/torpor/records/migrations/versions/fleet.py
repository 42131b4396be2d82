"""Hosts and leases, where checkpoints are, and quotas."""

import sqlalchemy as sa
from alembic import op

revision = "fleet"
down_revision = "spine"

# Readers page by id, so within a project an event must not commit before one with a lower id.
_EVENTS_IN_ORDER = """
CREATE FUNCTION number_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1, hashtext(NEW.project_id));
    NEW.id := nextval('events_id_seq');
    RETURN NEW;
END $$
"""


def _text(name: str, *, key: bool = False, index: bool = False) -> sa.Column[str]:
    return sa.Column(name, sa.String, primary_key=key, nullable=False, index=index)


def upgrade() -> None:
    op.create_table("fleet", sa.Column("id", sa.Integer, primary_key=True), _text("key_check"))
    op.create_table(
        "hosts",
        _text("name", key=True),
        *map(_text, ("home_id", "state", "address", "version")),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("url", sa.String),
        sa.Column("runtimes", sa.JSON, nullable=False),
        sa.Column("cpu", sa.JSON, nullable=False),
        sa.Column("free_bytes", sa.BigInteger, nullable=False),
        sa.Column("guests", sa.Integer, nullable=False),
    )
    op.create_table(
        "fences",
        _text("name", key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("last_write", sa.String),
    )
    op.create_table(
        "arrivals",
        _text("sandbox_id", key=True),
        _text("project_id"),
        _text("host", index=True),
        _text("origin"),
    )
    op.create_table(
        "copies",
        _text("checkpoint_id", key=True),
        _text("host", key=True),
        _text("project_id"),
        _text("sandbox_id", index=True),
        sa.Column("drop_at", sa.Double),
        sa.Index("ix_copies_host", "host", "drop_at"),
    )
    op.create_table(
        "checkpoint_needs",
        _text("checkpoint_id", key=True),
        _text("project_id"),
        sa.Column("cpu", sa.JSON, nullable=False),
    )
    op.create_table(
        "shared_files",
        _text("project_id", key=True),
        _text("label", key=True),
        _text("name"),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "quotas",
        _text("project_id", key=True),
        *(sa.Column(name, sa.BigInteger) for name in ("running", "memory_bytes", "stored_bytes")),
    )
    if op.get_bind().dialect.name == "postgresql":
        _for_many_hosts()


def _for_many_hosts() -> None:
    op.execute(_EVENTS_IN_ORDER)
    op.execute(
        "CREATE TRIGGER number_event BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION number_event()"
    )
    op.execute("CREATE INDEX ix_hosts_expiry ON hosts (expires_at) WHERE state NOT IN ('stopped', 'lost')")
    op.execute("CREATE INDEX ix_sandboxes_host ON sandboxes (host) WHERE state <> 'terminated'")
    for column in ("expires_at", "sink_at", "wake_at", "instance_id"):
        op.execute(f"CREATE INDEX ix_owned_{column} ON sandboxes (host, {column}) WHERE {column} IS NOT NULL")

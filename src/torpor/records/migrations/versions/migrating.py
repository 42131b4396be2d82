"""Whether a sandbox sleeps only so that a daemon can run it again. In 0.1.0, `wake_at = 0` meant that."""

import sqlalchemy as sa
from alembic import op

revision = "migrating"
down_revision = "spine"

# During a fleet's rolling upgrade, hosts of 0.1.0 begin and end migrations without writing the column.
_FILL_IN = """
CREATE FUNCTION fill_in_migrating() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.migrating := NEW.state = 'sleeping' AND NEW.wake_at IS NOT DISTINCT FROM 0;
    RETURN NEW;
END $$
"""


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("migrating", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute("UPDATE sandboxes SET migrating = true WHERE state = 'sleeping' AND wake_at = 0")
    if op.get_bind().dialect.name == "postgresql":
        op.execute(_FILL_IN)
        op.execute(
            "CREATE TRIGGER fill_in_migrating BEFORE UPDATE OF state, wake_at ON sandboxes FOR EACH ROW "
            "WHEN (NEW.migrating = OLD.migrating) EXECUTE FUNCTION fill_in_migrating()"
        )

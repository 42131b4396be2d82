"""Alembic revisions. Each subject has its own branch off `spine`, and an upgrade goes to all heads."""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from torpor.errors import DamagedError

_FOLDER = Path(__file__).parent
_LOCK = int.from_bytes(b"torpor")
# Names the revisions that were applied last, so that an ordinary start need not load Alembic.
_applied = sa.Table("applied_revisions", sa.MetaData(), sa.Column("names", sa.Text, nullable=False))


def upgrade(engine: sa.Engine) -> None:
    names = " ".join(sorted(path.stem for path in (_FOLDER / "versions").glob("*.py")))
    with engine.begin() as connection:
        if connection.dialect.name == "postgresql":  # of hosts that start together, one does the work
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
        _applied.create(connection, checkfirst=True)
        if connection.scalar(sa.select(_applied.c.names)) != names:
            _run_alembic(connection)
            connection.execute(_applied.delete())
            connection.execute(_applied.insert().values(names=names))


def _run_alembic(connection: sa.Connection) -> None:
    from alembic import command, config, migration, script

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    known = {each.revision for each in script.ScriptDirectory.from_config(settings).walk_revisions()}
    if unknown := set(migration.MigrationContext.configure(connection).get_current_heads()) - known:
        raise DamagedError(
            f"a newer Torpor wrote these records (revision {min(unknown)}); upgrade Torpor",
            code="format_too_new",
        )
    command.upgrade(settings, "heads")

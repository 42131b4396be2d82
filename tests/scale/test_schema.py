"""Each table stands twice: as the code uses it, and as the revisions make it."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from torpor import plugins
from torpor.records import migrations
from torpor.records.database import metadata


def test_the_revisions_make_the_tables_that_the_code_describes():
    plugins.modules("torpor.records")
    migrations.upgrade(engine := sa.create_engine("sqlite://"))
    with engine.begin() as connection:
        connection.execute(sa.text("DROP TABLE applied_revisions"))
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_older_records_date_a_sandboxs_files_by_its_checkpoint():
    with sa.create_engine("sqlite://").begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(settings, "spine")
        (tables := sa.MetaData()).reflect(connection)

        def insert(table, **values):
            required = {
                each.name: 0 for each in tables.tables[table].c if not (each.nullable or each.primary_key)
            }
            connection.execute(tables.tables[table].insert(), required | values)

        insert("checkpoints", id="point", sandbox_id="paused", created_at=12.5)
        insert("sandboxes", id="paused", checkpoint_id="point")
        insert("sandboxes", id="fresh")
        command.upgrade(settings, "heads")
        found = connection.execute(sa.text("SELECT id, files_saved_at FROM sandboxes")).all()
        assert dict(found) == {"paused": 12.5, "fresh": None}

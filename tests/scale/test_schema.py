"""Each table stands twice: as the code uses it, and as the revisions make it."""

import sqlalchemy as sa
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

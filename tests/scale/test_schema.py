"""Each table stands twice: as the code uses it, and as the revisions make it."""

import contextlib
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from torpor import plugins
from torpor.records import migrations
from torpor.records.schema import metadata


def test_the_revisions_make_the_tables_that_the_code_describes():
    plugins.modules("torpor.records")
    migrations.upgrade(engine := sa.create_engine("sqlite://"))
    with engine.begin() as connection:
        connection.execute(sa.text("DROP TABLE applied_revisions"))
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


@contextlib.contextmanager
def upgraded_from(*revisions):
    """Gives a way to insert rows at those revisions, and one to upgrade and then query."""
    with sa.create_engine("sqlite://").begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
        for revision in revisions:
            command.upgrade(settings, revision)
        (tables := sa.MetaData()).reflect(connection)

        def insert(table, **values):
            required = {
                each.name: 0 for each in tables.tables[table].c if not (each.nullable or each.primary_key)
            }
            connection.execute(tables.tables[table].insert(), required | values)

        def upgrade(query):
            command.upgrade(settings, "heads")
            return dict(connection.execute(sa.text(query)).all())

        yield insert, upgrade


def test_older_records_date_a_sandboxs_files_by_its_checkpoint():
    with upgraded_from("spine") as (insert, upgrade):
        insert("checkpoints", id="point", sandbox_id="paused", created_at=12.5)
        insert("sandboxes", id="paused", checkpoint_id="point")
        insert("sandboxes", id="fresh")
        assert upgrade("SELECT id, files_saved_at FROM sandboxes") == {"paused": 12.5, "fresh": None}


def test_older_records_are_migrating_where_they_sleep_until_time_zero():
    with upgraded_from("spine") as (insert, upgrade):
        for name, wake_at in (("migrating", 0), ("timed", 12.5), ("asleep", None)):
            insert("sandboxes", id=name, state="sleeping", wake_at=wake_at)
        assert upgrade("SELECT id, migrating FROM sandboxes") == {"migrating": 1, "timed": 0, "asleep": 0}


def test_older_records_are_an_agents_only_where_the_trail_says_so():
    with upgraded_from("keys", "volumes", "listeners") as (insert, upgrade):
        for number, (name, role) in enumerate([("bot", "agent"), ("both", "admin"), ("both", "agent")]):
            insert("api_keys", id=f"key{number}", digest=str(number), name=name, role=role)
        for actor in ("bot", "both", "local", "local as mcp"):
            insert("sandboxes", id=actor)
            insert("events", sandbox_id=actor, kind="created", actor=actor, data={})
        insert("sandboxes", id="untold")
        insert("checkpoints", id="pause", sandbox_id="bot", kind="pause")
        insert("listeners", id="port", sandbox_id="local", port=80, tcp=False)
        insert(
            "events", sandbox_id="local", kind="listener_opened", actor="bot", data={"port": 80, "tcp": False}
        )
        for name, actors in (("bots", ["local", "bot"]), ("admins", ["bot", "local"])):
            insert("checkpoints", id=f"{name} point", sandbox_id="bot", kind="manual")
            insert("events", kind="checkpointed", actor=actors[-1], data={"checkpoint": f"{name} point"})
            insert("volumes", id=f"{name} volume", name=name)
            for actor in actors:
                insert("events", kind="volume_created", actor=actor, data={"volume": name})
        tables = "sandboxes", "checkpoints", "volumes", "listeners"
        found = upgrade(
            " UNION ".join(f"SELECT id, agent_id FROM {each} WHERE agent_id != ''" for each in tables)
        )
        bots = "bot", "pause", "port", "bots point", "bots volume"
        assert found == dict.fromkeys(bots, "key0") | {"local as mcp": "local"}


def test_older_approvals_that_were_cancelled_join_the_history():
    with upgraded_from("approvals") as (insert, upgrade):
        for status, decided_at in (("pending", None), ("cancelled", None), ("denied", 20)):
            insert("approvals", id=status, status=status, created_at=10, decided_at=decided_at)
        found = upgrade("SELECT id, decided_at FROM approvals")
        assert found == {"pending": None, "cancelled": 10, "denied": 20}

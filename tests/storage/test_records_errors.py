"""Which of SQLite's errors the records report as a full disk."""

import contextlib

import pytest
import sqlalchemy as sa

from torpor.errors import UnavailableError
from torpor.records.database import LocalRecords


@pytest.fixture
def records(tmp_path):
    with contextlib.closing(LocalRecords(tmp_path / "records.db")) as opened:
        yield opened


async def test_a_database_that_cannot_grow_is_a_full_disk(records):
    def overfill(connection):
        connection.exec_driver_sql("PRAGMA max_page_count = 1")  # SQLite takes this as its present size
        connection.exec_driver_sql("CREATE TABLE large AS SELECT zeroblob(1 << 20)")

    with pytest.raises(UnavailableError) as raised:
        await records.write(overfill)
    assert raised.value.code == "host_disk_full"


async def test_an_error_that_only_mentions_a_disk_is_not(records):
    with pytest.raises(sa.exc.OperationalError, match="no such column: disk_mb"):
        await records.write(lambda connection: connection.exec_driver_sql("SELECT disk_mb FROM sandboxes"))

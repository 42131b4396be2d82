"""Opens a home's records: SQLite for a single host, PostgreSQL for a fleet. A home never changes kind."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path

import sqlalchemy as sa

from torpor import durable
from torpor.core import home_checks, home_contents
from torpor.core.settings import FleetSettings, HostSettings
from torpor.errors import InvalidError
from torpor.records import mirror, sqlite_files, stamp
from torpor.records.database import HomeRecords, Records

_MARK = "fleet.id"


def check_kind(home: Path, settings: HostSettings) -> None:
    """Refuse a home of the other kind, whose guests and checkpoints this daemon would remove as leftovers."""
    in_fleet = (home / _MARK).exists()
    if settings.database_url is None and in_fleet:
        message = f"{home} belongs to a fleet's host; set TORPOR_DATABASE_URL, TORPOR_URL or TORPOR_HOME"
        raise InvalidError(message, code="home_in_fleet")
    joins = settings.database_url is not None and not in_fleet
    if joins and any(_has_sandboxes(home / name) for name in (sqlite_files.NAME, mirror.NAME)):
        message = f"{home} holds a single host's sandboxes or checkpoints; give the fleet another TORPOR_HOME"
        raise InvalidError(message, code="home_not_in_fleet")


def check_home(home: Path, settings: HostSettings) -> None:
    check_kind(home, settings)
    home_checks.check_place(home)
    if settings.database_url is None and not home_checks.check_local(home):
        with sqlite_files.peek(home / sqlite_files.NAME) as connection:
            home_contents.set_aside_unknown(home, connection)


def open_records(home: Path, settings: HostSettings) -> Records:
    """Open the records. Call `check_home` first."""
    if settings.database_url is None:
        return HomeRecords(home)
    from torpor.records.postgres import SharedRecords

    def check(connection: sa.Connection) -> None:
        if not home_checks.check_shared(home, connection):
            home_contents.set_aside_unknown(home, connection)

    if not (home / _MARK).exists():  # any stamp is from its time as a single host
        (home / stamp.NAME).unlink(missing_ok=True)
    url, lease = settings.database_url.get_secret_value(), FleetSettings.load().lease
    return SharedRecords(url, settings.host_name, lease, stamp.Stamp(home), check)


def _has_sandboxes(path: Path) -> bool:
    query = "SELECT 1 FROM sandboxes WHERE state != 'terminated' UNION ALL SELECT 1 FROM checkpoints"
    with contextlib.suppress(sa.exc.DatabaseError), sqlite_files.peek(path) as connection:
        return connection.exec_driver_sql(query).first() is not None
    return False


def home_id(home: Path) -> str:
    """An id for this home, which tells a restarted daemon from a second one with the same host name.

    A copy of the home has another id.
    """
    if not (path := home / _MARK).exists():
        durable.write(path, secrets.token_hex(16).encode())
    return f"{path.read_text(errors='replace').strip()}-{path.stat().st_ino}"

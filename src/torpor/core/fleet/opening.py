"""Choosing the records. A home belongs to a single host or to a fleet, and stays so."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path

from torpor import durable
from torpor.core.settings import FleetSettings, HostSettings
from torpor.errors import InvalidError
from torpor.records.database import LocalRecords, Records

_MARK = "fleet.id"


def open_records(home: Path, settings: HostSettings) -> Records:
    """Either kind of daemon would take the other's guests and checkpoints for leftovers, and remove them."""
    in_fleet = (home / _MARK).exists()
    if settings.database_url is None:
        if in_fleet:
            message = f"{home} belongs to a fleet's host; set TORPOR_DATABASE_URL, TORPOR_URL or TORPOR_HOME"
            raise InvalidError(message, code="home_in_fleet")
        (home / "records.db").touch(0o600)
        return LocalRecords(home / "records.db")
    if not in_fleet and _has_sandboxes(home / "records.db"):
        message = f"{home} holds a single host's sandboxes or checkpoints; give the fleet another TORPOR_HOME"
        raise InvalidError(message, code="home_not_in_fleet")
    from torpor.records.postgres import SharedRecords

    records = SharedRecords(
        settings.database_url.get_secret_value(), settings.host_name, FleetSettings.load().lease
    )
    (home / "records.db").touch(0o600)  # by which the daemon sees that its home is still there
    return records


def _has_sandboxes(path: Path) -> bool:
    import sqlite3

    query = "SELECT 1 FROM sandboxes WHERE state != 'terminated' UNION ALL SELECT 1 FROM checkpoints"
    if path.exists():
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as records:
            return records.execute(query).fetchone() is not None
    return False


def home_id(home: Path) -> str:
    """Tells a restarted daemon from a second one with the same name. A copy of a home has another."""
    if not (path := home / _MARK).exists():
        durable.write(path, secrets.token_hex(16).encode())
    return f"{path.read_text(errors='replace').strip()}-{path.stat().st_ino}"

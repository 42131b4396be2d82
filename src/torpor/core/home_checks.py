"""Checks that the records account for what is in the home. Nothing here writes.

Every sweep and collection deletes what the records do not name, so these checks come before all of them.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import sqlalchemy as sa

from torpor.checkpoints import manifest
from torpor.core import home_contents
from torpor.errors import ConflictError, DamagedError
from torpor.records import archived, checkpoints, events, mirror, sandboxes, sqlite_files, stamp, volumes

RESTORING = "restore.incomplete"

_POINT, _BOX = checkpoints.table.c, sandboxes.table.c
# Whatever shows that a daemon has used a home that has no stamp.
_TRACES = (
    "records.reserve",
    f"{sqlite_files.NAME}-wal",
    f"checkpoints/*/{manifest.NAME}",
    *("instances/*/*", "volumes/*", "journal/*", "archive/projects/*", "archive-index/*.sqlite"),
)
_REFUSAL = (
    "the records in {} {}. Nothing was changed: put the right ones back, "
    "or run `torpor repair` to rebuild them"
)


def _missing(records: object, problem: str) -> DamagedError:
    return DamagedError(_REFUSAL.format(records, problem), code="records_missing")


def _damaged(records: object, problem: str) -> DamagedError:
    return DamagedError(_REFUSAL.format(records, problem), code="records_damaged")


def _outdated(records: object) -> DamagedError:
    problem = "are older than this home, or belong to another"
    return DamagedError(_REFUSAL.format(records, problem), code="records_outdated")


def check_place(home: Path) -> None:
    """Refuse a home that was moved while guests ran in it: their runtimes know their files by path."""
    for link in (folder / "program" for folder in home_contents.guests(home).values()):
        if link.is_symlink() and not link.exists() and (home / "artifacts" / link.readlink().name).exists():
            raise ConflictError(
                f"{home} was moved from {link.readlink().parent.parent} while sandboxes ran in it. Nothing "
                "was changed: move it back, and pause them with `--tier disk` before you move it again",
                code="home_moved",
            )


def check_local(home: Path) -> bool:
    """Raise unless `records.db` is this home's latest. Returns False if no stamp or mirror proves that."""
    if (home / RESTORING).exists():
        message = f"a restore into {home} was cut short; run `torpor restore` again"
        raise DamagedError(message, code="restore_incomplete")
    try:
        return _check_against(home, *_read_mirror(home))
    except DamagedError:  # only now is it worth reading the whole mirror
        with sqlite_files.peek(home / mirror.NAME) as connection:
            if not sqlite_files.damage(sqlite_files.driver(connection)):
                raise
        return _check_against(home, None, set())


def _check_against(home: Path, mirrored: stamp.Position | None, kept: set[str | None]) -> bool:
    path = home / sqlite_files.NAME
    positions = [position for position in (stamp.read(home), mirrored) if position]
    try:
        with sqlite_files.peek(path) as connection:
            if problem := sqlite_files.damage(sqlite_files.driver(connection)):
                raise _damaged(path, f"are damaged ({problem})")
            if not sa.inspect(connection).has_table(sandboxes.table.name):
                # A first start that was cut short leaves a log beside a database without tables.
                traces = [each for each in _TRACES if not (sqlite_files.size(path) and each.endswith("-wal"))]
                if positions or any(any(home.glob(pattern)) for pattern in traces):
                    raise _missing(path, "are empty" if path.exists() else "are missing")
            elif not all(stamp.reached(connection, position) for position in positions):
                raise _outdated(path)
            elif mirrored and stamp.latest(connection) == mirrored and not kept <= _kept(connection):
                raise _damaged(path, f"lack rows that {mirror.NAME} has")
            elif not positions and _shows_later_work(home, connection):
                raise _outdated(path)
    except sa.exc.DatabaseError as error:
        raise _damaged(path, f"cannot be read ({error.orig})") from error
    return bool(positions)


def check_shared(home: Path, connection: sa.Connection) -> bool:
    """Raise unless the fleet's database is up to date for this home.

    Returns False if no stamp proves that.
    """
    records, position = "the database of TORPOR_DATABASE_URL", stamp.read(home)
    has_tables = sa.inspect(connection).has_table(sandboxes.table.name)
    if position is not None and has_tables:
        if not stamp.reached(connection, position):
            raise _outdated(records)
        return True
    empty = not has_tables or connection.scalar(sa.select(_BOX.id).limit(1)) is None
    if empty and (position or home_contents.checkpoints(home) or home_contents.guests(home)):
        raise _missing(records, "are empty")
    return False


def _kept(connection: sa.Connection) -> set[str | None]:
    """The checkpoints and guests that these records keep from the sweep."""
    return {
        *connection.scalars(sa.select(_POINT.id)),
        *connection.scalars(sa.select(_BOX.instance_id).distinct()),
    }


def _read_mirror(home: Path) -> tuple[stamp.Position | None, set[str | None]]:
    with contextlib.suppress(sa.exc.DatabaseError), sqlite_files.peek(home / mirror.NAME) as connection:
        if position := stamp.latest(connection):
            return position, _kept(connection)
    return None, set()


def _shows_later_work(home: Path, connection: sa.Connection) -> bool:
    """Whether a home without a stamp holds something that is newer than these records."""
    kept, folders = _kept(connection), home_contents.checkpoints(home)
    unknown = [folder / manifest.NAME for name, folder in folders.items() if name not in kept]
    only_here = sa.select(_POINT.id).where(_POINT.id.not_in(sa.select(archived.table.c.checkpoint_id)))
    if unknown and not folders.keys() >= set(connection.scalars(only_here)):
        return True
    if sqlite_files.companions(home / sqlite_files.NAME)[0].exists():  # SQLite's log outlasts only a crash
        return False
    named = set(connection.scalars(sa.union(sa.select(volumes.table.c.id), sa.select(volumes.deleted.c.id))))
    unknown += [folder for name, folder in home_contents.volumes(home).items() if name not in named]
    last = connection.scalar(sa.select(events.table.c.at).order_by(events.table.c.id.desc()).limit(1)) or 0
    return (
        any(path.stat().st_mtime > last for path in unknown) or not home_contents.guests(home).keys() <= kept
    )

"""Lists what a home holds, without reading its records. Every function blocks."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

import sqlalchemy as sa

from torpor import durable
from torpor.checkpoints import manifest
from torpor.records import checkpoints as checkpoint_records
from torpor.records import copies

SET_ASIDE = "set-aside"

log = logging.getLogger(__name__)


def checkpoints(parent: Path) -> dict[str, Path]:
    """The complete folders in `parent`/checkpoints, by id."""
    sealed = parent.glob(f"checkpoints/[!.]*/{manifest.NAME}")
    return {path.parent.name: path.parent for path in sealed}


def guests(home: Path) -> dict[str, Path]:
    """The folders of the living guests, by the id of their instance."""
    found = {}
    for folder in home.glob("instances/*/*"):
        with contextlib.suppress(OSError, ValueError):
            if os.path.samefile(f"/proc/{int((folder / 'keeper').read_text())}/cwd", folder):
                found[folder.name] = folder
    return found


def volumes(home: Path) -> dict[str, Path]:
    return {path.name: path for path in home.glob("volumes/vol*") if path.is_dir()}


def set_aside_unknown(home: Path, connection: sa.Connection) -> None:
    """Move checkpoints that have no record out of the sweep's way, when the records may be incomplete."""
    if not (folders := checkpoints(home)):
        return
    named = sa.union(sa.select(checkpoint_records.table.c.id), sa.select(copies.table.c.checkpoint_id))
    known = set(connection.scalars(named))
    for checkpoint_id, folder in folders.items():
        if checkpoint_id not in known:
            (home / SET_ASIDE).mkdir(0o700, exist_ok=True)
            (home / SET_ASIDE / "checkpoints").mkdir(exist_ok=True)
            durable.publish(folder, target := home / SET_ASIDE / "checkpoints" / checkpoint_id)
            log.warning("no record names %s; delete it, or bring it back with `torpor repair`", target)

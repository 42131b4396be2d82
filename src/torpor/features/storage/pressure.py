"""Shortens the time that the archive keeps deleted checkpoints, if it shares the home's full disk."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from torpor.features.storage.transfers import Transfers

_CHECK_SECONDS = 60


def _shares_disk(transfers: Transfers) -> bool:
    scheme, _, path = transfers.location.url.partition("://")
    with contextlib.suppress(OSError):
        if scheme == "file" and not transfers.host.cluster.shared:
            return Path(path).stat().st_dev == transfers.host.home.stat().st_dev
    return False


def gc_delay(transfers: Transfers) -> float:
    """How long a deleted checkpoint is kept.

    It is zero on a disk that is nearly full: checkpoints are then archived early, and would fill the rest.
    """
    settings, home = transfers.settings, transfers.host.home
    pressed = _shares_disk(transfers) and shutil.disk_usage(home).free < settings.disk_tier_min_free
    return 0 if pressed else settings.gc_delay


def next_check(transfers: Transfers, due: float) -> float:
    """When to consider collecting next: at `due`, or sooner if the disk could fill before then."""
    return min(due, transfers.host.clock.now() + _CHECK_SECONDS) if _shares_disk(transfers) else due

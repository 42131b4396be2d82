"""Clears what a killed backup left in the home."""

from __future__ import annotations

import asyncio

from torpor.core.feature import Feature
from torpor.features.backup import snapshot


class Backups(Feature):
    async def start(self) -> None:
        await asyncio.to_thread(snapshot.clear_leftovers, self.host.home)

"""Locks by name, for anything that is not a sandbox."""

from __future__ import annotations

import asyncio
import weakref


class NamedLocks:
    """One lock for each name: `async with locks[name]`. A lock that nobody holds or awaits is forgotten."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def __getitem__(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

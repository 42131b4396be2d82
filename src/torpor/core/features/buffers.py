"""Keeps the C library from handing each large buffer back to the kernel, and faulting the next one in."""

from __future__ import annotations

import ctypes

from torpor.core.feature import Feature

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Buffers(Feature):
    async def start(self) -> None:
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, 2 << 20)  # above the largest read from a channel
            mallopt(_M_TRIM_THRESHOLD, 8 << 20)

"""Tuning of the C library's allocator."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_buffers() -> None:
    """Keep the allocator from handing each large buffer back to the kernel, and faulting the next one in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)  # above the largest read from a channel
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)

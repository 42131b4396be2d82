"""Limits how many of a sandbox's denials become events, so that a guest cannot fill the records."""

from __future__ import annotations

from torpor.network.rules import Target

PER_MINUTE = 120
_REPEAT_SECONDS = 2.0  # one look-up is several queries, and clients try again by themselves


class DenialLimiter:
    def __init__(self) -> None:
        self._recent: list[tuple[float, Target]] = []
        self._dropped = 0

    def admit(self, target: Target, now: float) -> int | None:
        """Count a denial. Returns None to leave it out, or else how many the limit has left out before it."""
        self._recent = [entry for entry in self._recent if entry[0] > now - 60]
        if any(seen == target and at > now - _REPEAT_SECONDS for at, seen in self._recent):
            return None
        if len(self._recent) >= PER_MINUTE:
            self._dropped += 1
            return None
        self._recent.append((now, target))
        dropped, self._dropped = self._dropped, 0
        return dropped

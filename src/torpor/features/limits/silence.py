"""Detects a guest agent that has gone silent.

Callers' own calls may last for days, so they have no deadline.
"""

from __future__ import annotations

from torpor.core import waits
from torpor.core.clock import Clock
from torpor.core.guest import Guest

_LONGEST_STEP = 2.0  # between two checks. In a longer gap the host was suspended, or the daemon did not run.


class SilenceDetector:
    """Ends the calls to a guest agent that sends nothing, not even for a ping. The guest lives on."""

    def __init__(self, guest: Guest, clock: Clock) -> None:
        self._guest, self._clock = guest, clock
        self._received = -1
        self._checked = clock.steady(), guest.frozen_seconds()
        self._seconds = 0.0  # since its last frame, or since half of the deadline last passed
        self._starvation: waits.Starvation | None = None  # since the ping

    def check(self) -> None:
        """Ping a quiet guest agent, and end its calls if it stays silent. Call this every second or so."""
        channel = self._guest.channel
        self._seconds += self._step()
        if channel.received != self._received or not channel.connected or not channel.calls:
            self._received, self._seconds, self._starvation = channel.received, 0.0, None
        elif self._seconds > waits.ANSWER_SECONDS / 2:
            if self._starvation is None:
                channel.open("ping", quietly=True)
                self._starvation = self._guest.starvation(waits.ANSWER_SECONDS)
            if not self._starvation.excuses():
                channel.give_up(waits.silent("answer", waits.ANSWER_SECONDS))
                self._starvation = None
            self._seconds = 0.0

    def _step(self) -> float:
        """The seconds for which the guest should have run since the last check.

        A thaw that hangs counts too.
        """
        guest, (then, frozen_then) = self._guest, self._checked
        now, frozen = self._checked = self._clock.steady(), guest.frozen_seconds()
        thawing = guest.instance.frozen and not guest.holds
        return min(now - then - (0 if thawing else frozen - frozen_then), _LONGEST_STEP)

"""The deadline on callers' own calls, which may rightly last for days: the agent must show signs of life."""

from __future__ import annotations

from torpor.channel import Stream
from torpor.core import waits
from torpor.core.clock import Clock
from torpor.core.guest import Guest


class Silence:
    """Ends the calls to a guest whose agent sends nothing, not even for a ping. The guest lives on."""

    def __init__(self, guest: Guest, clock: Clock) -> None:
        self._guest, self._clock = guest, clock
        self._received = -1
        self._since = 0.0  # of its last frame, or of the ping
        self._ping: Stream | None = None

    def check(self) -> None:
        """Call this every second or so. Time that the guest spends frozen does not count."""
        channel, now = self._guest.channel, self._clock.steady() - self._guest.frozen_seconds()
        if channel.received != self._received or not channel.connected or not channel.calls:
            self._received, self._since, self._ping = channel.received, now, None
        elif now > self._since + waits.ANSWER_SECONDS / 2:
            if self._ping is None:
                self._ping = channel.open("ping", quietly=True)
            else:
                channel.give_up(waits.silent("answer", waits.ANSWER_SECONDS))
                self._ping = None
            self._since = now

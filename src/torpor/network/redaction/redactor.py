"""Replaces the values of secrets in bytes that arrive in pieces."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

from torpor.network.redaction.patterns import Pattern

QUIET_SECONDS = 0.2

Receive = Callable[[], Awaitable[bytes]]  # gives b"" at the end, and loses nothing if it is cancelled

_TO_LAST_CONTROL = re.compile(rb".*[\x00-\x1f]", re.DOTALL)
_TO_LAST_SPACE = re.compile(rb".*[\x00-\x20]", re.DOTALL)


class Redactor:
    """Replaces values with their placeholders. The output is the same however the input was split.

    `feed` holds back the last word whatever it is. If it held back only what begins like a value, a guest
    could have a server repeat guesses, and read the value letter by letter from where the pieces end.
    """

    def __init__(self, patterns: Sequence[Pattern], *, same_length: bool = False) -> None:
        """With `same_length`, a placeholder is cut or padded to the length of what it replaces."""
        self._patterns, self._same_length = patterns, same_length
        self._longest = max(each.longest for each in patterns)
        self._to_last_gap = _TO_LAST_CONTROL if any(each.has_space for each in patterns) else _TO_LAST_SPACE
        self.held = b""
        self.found = False

    def feed(self, data: bytes) -> bytes:
        text = self.held + data
        earliest = max(0, len(text) - self._longest)
        gap = self._to_last_gap.match(text, earliest)
        return self._replace(text, gap.end() if gap else earliest)

    def release(self) -> bytes:
        """Give up what is held, except the beginning of a value. It is for a server that has gone quiet."""
        return self._replace(self.held, min(each.unfinished(self.held) for each in self._patterns))

    def finish(self, data: bytes = b"") -> bytes:
        text = self.held + data
        return self._replace(text, len(text))

    def _replace(self, text: bytes, settled: int) -> bytes:
        """Redact the text up to `settled`, and hold the rest.

        The caller ensures that no match which begins before `settled` depends on what is still to come.
        """
        matches = [(*span, each.placeholder) for each in self._patterns for span in each.matches(text)]
        pieces, done = [], 0
        for start, end, placeholder in sorted(matches, key=lambda match: (match[0], -match[1])):
            if done <= start < settled:
                fitted = placeholder[: end - start].ljust(end - start, b"_")
                pieces += [text[done:start], fitted if self._same_length else placeholder]
                done, self.found = end, True
        settled = max(done, settled)
        self.held = text[settled:]
        return b"".join([*pieces, text[done:settled]])


async def redacted(
    receive: Receive, redactor: Redactor, decode: Callable[[bytes], Iterable[bytes]] = lambda data: [data]
) -> AsyncIterator[bytes]:
    """A stream without its secrets. If it breaks, what was held back is dropped."""
    timeout = None
    while True:
        try:
            async with asyncio.timeout(timeout) as scope:
                data = await receive()
        except TimeoutError:
            if not scope.expired():
                raise
            timeout = None
            if clean := redactor.release():
                yield clean
            continue
        for piece in decode(data):
            if clean := redactor.feed(piece):
                yield clean
            await asyncio.sleep(0)  # a few bytes may expand to many pieces
        if not data:
            break
        timeout = QUIET_SECONDS if redactor.held else None
    if clean := redactor.finish():
        yield clean

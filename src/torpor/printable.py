"""Text in which nothing is hidden, for a terminal or a chat message."""

from __future__ import annotations

import re

# Python counts these as printable, but they draw nothing: fillers, variation selectors and a blank.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def printable(value: object) -> str:
    """The value on one line, with an escape for each character that is unseen or moves other text."""
    text = "-" if value is None else str(value)
    return "".join(
        char if char.isprintable() and not _BLANK.match(char) else char.encode("unicode_escape").decode()
        for char in text
    )

"""File modes as `chmod` takes them."""

from __future__ import annotations

import re
import stat

_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=][rwxXst]*)+)")
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_MAX_LENGTH = 100


def changed(mode: int, text: str) -> int:
    """`mode` after a change such as `755` or `u+x,go=rX`, or none if `text` is empty. Raises ValueError."""
    if re.fullmatch("0*[0-7]{1,4}", text):
        return stat.S_IFMT(mode) | int(text, 8)
    bits = _BITS | {"X": 0o111 if stat.S_ISDIR(mode) or mode & 0o111 else 0}
    for clause in text.split(",") if text else ():
        if len(text) > _MAX_LENGTH or not (found := _CLAUSE.fullmatch(clause)):
            raise ValueError("write --chmod in a form such as 755 or u+x,go=rX")
        mask = 0
        for letter in found[1] or "a":
            mask |= _CLASSES[letter]
        for operator, letters in re.findall("([-+=])([^-+=]*)", found[2]):
            if operator == "=":
                mode &= ~mask
            for letter in letters:
                mode = mode & ~(bits[letter] & mask) if operator == "-" else mode | bits[letter] & mask
    return mode

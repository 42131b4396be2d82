"""The ways in which a server may write a secret's value, and how to find them."""

from __future__ import annotations

import base64
import functools
import html
import json
import math
import re
import string
from collections.abc import Iterator, Sequence

from torpor.errors import UnavailableError

SHORTEST = 8  # a shorter value could be part of any reply by chance

_BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_URL_SAFE = {"+": "-", "/": "_"}
_PARTS = re.compile(r"[A-Za-z0-9]{1,32}|.", re.DOTALL)
_INSIDE_WORD = re.compile(rb"(?<=[A-Za-z0-9])(?<!%[0-9A-Fa-f]{2})(?<!\\[nrt])(?<!\\u[0-9A-Fa-f]{4})")
_HEAD_PARTS = 5  # few, since a regular expression backtracks over each

Part = tuple[bytes, ...]  # the spellings of one piece of a value


def unreadable(why: str) -> UnavailableError:
    return UnavailableError(
        f"the server has answered, but its reply is withheld, since it could show a secret: {why}",
        code="upstream_unreadable",
        retryable=False,
    )


class Pattern:
    """One value, with any of its punctuation escaped as in JSON, a URL or HTML."""

    def __init__(self, parts: Sequence[Part], placeholder: bytes, *, whole_word: bool = False) -> None:
        self.placeholder, self._parts, self._whole_word = placeholder, parts, whole_word
        self.longest = sum(max(map(len, part)) for part in parts)
        self.has_space = any(b" " in part for part in parts)
        self._anchor = max((part[0] for part in parts if len(part) == 1), key=len, default=b"")
        self._head = re.compile(b"".join(map(_either, parts[:_HEAD_PARTS])))
        self._initial = re.compile(_either(tuple({each[:1] for each in parts[0]})))

    def matches(self, text: bytes) -> Iterator[tuple[int, int]]:
        """The start and the end of each match, overlapping ones included."""
        if self._anchor not in text:  # several times faster than the expression
            return
        for start, end, _ in self._tried(self._head, text):
            joined = self._whole_word and (_INSIDE_WORD.match(text, start) or text[end : end + 1].isalnum())
            if end and not joined:
                yield start, end

    def unfinished(self, text: bytes) -> int:
        """Where a match begins that more text could complete, or else the text's length."""
        return next((start for start, _, open in self._tried(self._initial, text) if open), len(text))

    def _tried(self, candidates: re.Pattern[bytes], text: bytes) -> Iterator[tuple[int, int, bool]]:
        """For each candidate: its start, its end or 0, and whether the text ran out on the way."""
        start, steps = -1, 2 * len(text) + 10_000
        while found := candidates.search(text, start + 1):
            start, ran_out = found.start(), False
            places = {start}
            for part in self._parts:
                steps -= len(places)
                ran_out = ran_out or any(
                    len(text) - at < len(each) and each.startswith(text[at:])
                    for at in places
                    for each in part
                )
                places = {at + len(each) for at in places for each in part if text.startswith(each, at)}
                if not places:
                    break
            if steps < 0:  # a value that repeats itself would otherwise take quadratic time
                raise unreadable("it repeats a part of the value too often to be searched")
            yield start, max(places, default=0), ran_out


@functools.lru_cache(maxsize=256)
def patterns_for(value: bytes, placeholder: bytes) -> tuple[Pattern, ...]:
    """The value as text, and inside Base64 at each of the three offsets that it can have there."""
    if len(value) < SHORTEST:
        return ()
    forms = (_as_text(value), *(_in_base64(value, offset) for offset in range(3)))
    return tuple(Pattern(parts, placeholder) for parts in forms)


def word_pattern(value: bytes, placeholder: bytes) -> Pattern:
    """A pattern for a short value, which matches only where no letter or digit adjoins it."""
    return Pattern(_as_text(value), placeholder, whole_word=True)


def _as_text(value: bytes) -> list[Part]:
    return [_spellings(piece) for piece in _PARTS.findall(value.decode(errors="replace"))]


def _either(part: Part) -> bytes:
    return b"(?:%s)" % b"|".join(map(re.escape, part))


def _spellings(piece: str) -> Part:
    return (piece.encode(),) if piece.isascii() and piece.isalnum() else _escapes(piece)


@functools.lru_cache(maxsize=1024)
def _escapes(char: str) -> Part:
    found = {"+"} if char == " " else set()
    for text in {char, char.encode().decode("latin-1")}:  # many servers read a header as Latin-1
        units = text.encode("utf-16-be").hex(" ", 2).split()
        percent = "".join(f"%{byte:02x}" for byte in text.encode())
        found |= {text, json.dumps(text)[1:-1], text.replace("/", r"\/"), html.escape(text)}
        for case in (str.lower, str.upper):
            found |= {case(percent), case(percent).replace("%", "%25")}
            found.add("".join(rf"\u{case(unit)}" for unit in units))
            found.add("".join(f"&#x{case(f'{ord(each):x}')};" for each in text))
        found.add("".join(f"&#{ord(each)};" for each in text))
    return tuple(each.encode() for each in sorted(found))


def _in_base64(value: bytes, offset: int) -> list[Part]:
    """The parts of the value in Base64, when `offset` bytes precede it.

    They start at the first digit that depends on the value alone. The last digit may share bits with what
    follows, so it has several forms.
    """
    first, end = math.ceil(offset * 8 / 6), math.ceil((offset + len(value)) * 8 / 6)
    low, high = (base64.b64encode(bytes(offset) + value + fill)[first:end] for fill in (b"\0", b"\xff"))

    def digits(piece: str) -> Part:
        return _spellings(piece) + (_spellings(_URL_SAFE[piece]) if piece in _URL_SAFE else ())

    last = _BASE64[_BASE64.index(low[-1]) : _BASE64.index(high[-1]) + 1].decode()
    return [*map(digits, _PARTS.findall(low[:-1].decode())), tuple(each for c in last for each in digits(c))]

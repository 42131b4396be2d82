"""Path patterns as Docker reads them, in `COPY` and in `.dockerignore`. They differ from Git's."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Sequence

from torpor.errors import InvalidError


def decode(raw: bytes, name: str) -> str:
    """Decode a UTF-8 file, with or without a BOM, and normalise its line ends."""
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"{name} line {line}: save the file as UTF-8", code="dockerfile_invalid") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parts(pattern: str) -> list[str]:
    return [part for part in posixpath.normpath(pattern).split("/") if part not in ("", ".")]


def matches_name(pattern: str, name: str) -> bool:
    if "\\" in pattern or "[^" in pattern:
        pattern = re.sub(
            r"\\(.)", lambda m: f"[{m[1]}]" if m[1] in "*?[" else m[1], pattern.replace("[^", "[!")
        )
    return fnmatch.fnmatchcase(name, pattern)


def _progress(pattern: Sequence[str], path: Sequence[str]) -> tuple[bool, bool]:
    """Whether the pattern matches the path or a folder above it, and whether it could match below it."""
    states = {0}  # how much of the pattern has been used, for each way to match so far
    for name in path:
        for index, part in enumerate(pattern[:-1]):
            if index in states and part == "**":
                states.add(index + 1)
        advanced = {index + 1 for index in states if matches_name(pattern[index], name)}
        if len(pattern) in advanced:
            return True, True
        states = advanced | {index for index in states if pattern[index] == "**"}
    return False, bool(states)


def touches(pattern: str, path: Sequence[str]) -> bool:
    """Whether `COPY pattern` needs the path: it is matched, inside a match, or on the way to one."""
    return not (steps := parts(f"/{pattern}")) or _progress(steps, path)[1]


class Ignore:
    """The rules of a `.dockerignore`. The last rule that matches decides."""

    def __init__(self, text: str = "") -> None:
        lines = [line.strip() for line in text.split("\n") if not line.startswith("#")]
        rules = [(line.startswith("!"), parts(line.removeprefix("!").strip())) for line in lines if line]
        self._rules = [(keeps, pattern) for keeps, pattern in rules if pattern]

    def excludes(self, path: Sequence[str]) -> bool:
        return next((not keeps for keeps, rule in reversed(self._rules) if _progress(rule, path)[0]), False)

    def may_keep_below(self, path: Sequence[str]) -> bool:
        return any(keeps and _progress(rule, path)[1] for keeps, rule in self._rules)

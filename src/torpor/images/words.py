"""Quotes and variables in a Dockerfile's arguments.

dockerfile-parse has a splitter too, but it turns `${NAME:-default}` into nonsense, with no error.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_NAME = re.compile(r"\w+", re.ASCII)
_BRACED = re.compile(r"\{(\w+)(?:(?=\})|(:?)([-+?]))", re.ASCII)
_MAX_LENGTH = 100_000


def split(text: str, escape: str = "\\") -> list[str]:
    """Cut at spaces outside quotes and `${…}`. The words keep their quotes."""
    mark = re.escape(escape)
    return re.findall(rf"""(?:{mark}.|"(?:{mark}.|[^"])*+"|'[^']*+'|\$\{{[^{{}}]*+\}}|\S)++""", text)


def expand(text: str, variables: Mapping[str, str] | None, escape: str = "\\") -> str:
    """Remove quotes and fill in variables, or with `None` only check the syntax. Raises ValueError."""
    position = 0

    def variable() -> str:
        nonlocal position
        if plain := _NAME.match(text, position):
            position = plain.end()
            return (variables or {}).get(plain[0], "")
        if not text.startswith("{", position):
            return "$"
        if not (braced := _BRACED.match(text, position)):
            raise ValueError("of ${…}, only the forms ${A}, ${A:-B}, ${A:+B} and ${A:?B} are supported")
        position = braced.end()
        name, colon, operator = braced.groups()
        value, word = (variables or {}).get(name), until("}")
        is_set = bool(value) if colon else value is not None
        if operator == "?" and not is_set and variables is not None:
            raise ValueError(f"{name}: {word or 'it must be set'}")
        if operator == "+":
            return word if is_set else ""
        return (value or "") if is_set else word

    def until(end: str) -> str:
        nonlocal position
        result = ""
        while position < len(text):
            character, following = text[position], text[position + 1 : position + 2]
            position += 1
            if character == end:
                return result
            if end == "'":
                result += character
            elif character == escape and (end != '"' or following in ('"', "$", escape)):
                result += following
                position += 1
            elif character in "'\"" and end != '"':
                result += until(character)
            else:
                result += variable() if character == "$" else character
            if len(result) > _MAX_LENGTH:
                raise ValueError(f"a value is longer than {_MAX_LENGTH:,} characters")
        if end:
            raise ValueError(f"a closing {end} is missing")
        return result

    try:
        return until("")
    except RecursionError:
        raise ValueError("variables are nested too deeply") from None

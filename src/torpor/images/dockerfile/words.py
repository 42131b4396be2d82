"""Quotes and variables in a Dockerfile's arguments.

The parser's library expands them too, but bounds neither a result's length nor a pattern's time, and this
runs in the daemon.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_NAME = re.compile(r"\w+", re.ASCII)
_BRACED = re.compile(r"\{(\w+)(?:(?=\})|(:?[-+?]|##?|%%?|//?))", re.ASCII)
_MAX_LENGTH = 100_000
_MAX_MATCHED, _MAX_PATTERN = 4096, 200


def _too_long() -> ValueError:
    return ValueError(f"a value is longer than {_MAX_LENGTH:,} characters")


def _edited(value: str, operator: str, pattern: str, replacement: str) -> str:
    """Apply `#`, `##`, `%`, `%%`, `/` or `//`. The groups are atomic, so that no pattern backtracks."""
    if len(value) > _MAX_MATCHED or len(pattern) > _MAX_PATTERN:
        raise ValueError(f"a pattern of {_MAX_PATTERN} characters may search at most {_MAX_MATCHED:,}")
    order = -1 if operator[0] == "%" else 1  # a suffix is a prefix, read backwards
    pieces = [""]
    for token in re.findall(r"\\.|.", pattern, re.DOTALL)[::order]:
        if token == "*":
            pieces.append("")
        else:
            pieces[-1] += "." if token == "?" else re.escape(token[-1])
    first, *rest = pieces
    tail = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    tail += "".join(f".*{'?' if operator in ('#', '%') else ''}{piece}" for piece in rest[-1:])
    if operator[0] != "/":
        return re.sub(rf"(?s)\A{first}{tail}", "", value[::order])[::order]
    if rest:  # the longest match leaves nothing that could match again
        return re.sub(rf"(?s)\A(?>(.*?){first}){tail}", lambda found: found[1] + replacement, value)
    kept = re.split(f"(?s){first}", value, maxsplit=int(operator == "/")) if first else [value]
    if (len(kept) - 1) * len(replacement) > _MAX_LENGTH:
        raise _too_long()
    return replacement.join(kept)


def expand(text: str, variables: Mapping[str, str] | None, escape: str = "\\", *, quotes: bool = True) -> str:
    """Remove quotes and fill in variables, or with `None` only check the syntax. Raises ValueError.

    A here-document has no `quotes`: they are ordinary characters there.
    """
    position = 0

    def variable() -> str:
        nonlocal position
        if plain := _NAME.match(text, position):
            position = plain.end()
            return (variables or {}).get(plain[0], "")
        if not text.startswith("{", position):
            return "$"
        if not (braced := _BRACED.match(text, position)):
            raise ValueError("after ${NAME, write } or one of :- :+ :? - + ? # ## % %% / //")
        position = braced.end()
        value, operator = (variables or {}).get(braced[1]), braced[2] or "-"
        if operator[0] in "#%/":
            pattern = until("/" if operator[0] == "/" else "}", keep_escapes=True)
            return _edited(value or "", operator, pattern, until("}") if operator[0] == "/" else "")
        word, is_set = until("}"), bool(value) if operator[0] == ":" else value is not None
        if operator[-1] == "?" and not is_set and variables is not None:
            raise ValueError(f"{braced[1]}: {word or 'it must be set'}")
        if operator[-1] == "+":
            return word if is_set else ""
        return (value or "") if is_set else word

    def until(end: str, *, keep_escapes: bool = False) -> str:
        nonlocal position
        result = ""
        while position < len(text):
            character, following = text[position], text[position + 1 : position + 2]
            position += 1
            if character == end:
                return result
            if end == "'":
                result += character
            elif character == escape and (
                following in ("$", escape) or (quotes and (end != '"' or following == '"'))
            ):
                result += "\\" * keep_escapes + following
                position += 1
            elif quotes and character in "'\"" and end != '"':
                result += until(character)
            else:
                result += variable() if character == "$" else character
            if len(result) > _MAX_LENGTH:
                raise _too_long()
        if end:
            raise ValueError(f"a closing {end} is missing")
        return result

    try:
        return until("")
    except RecursionError:
        raise ValueError("variables are nested too deeply") from None

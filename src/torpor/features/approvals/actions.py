"""An action as JSON text that keeps every number as it was written, and every repeated key.

A parser rounds `0.10000000000000000001` and drops a repeated key, so reviewers are shown this text.
"""

from __future__ import annotations

import json
from typing import Any


class _Number(str):
    """A number's own spelling."""


def _read(text: str | bytes) -> Any:
    """Parse JSON into lists, and into tuples of pairs for objects."""
    return json.loads(text, parse_int=_Number, parse_float=_Number, object_pairs_hook=tuple)


def _write(value: Any) -> str:
    match value:
        case _Number():
            return value
        case list():
            return f"[{', '.join(map(_write, value))}]"
        case tuple():
            return f"{{{', '.join(f'{text_of(key)}: {_write(each)}' for key, each in value)}}}"
    return text_of(value)


def text_of(action: Any) -> str:
    """The text of an action that came as a value."""
    return json.dumps(action, allow_nan=False, ensure_ascii=False)


def tidied(text: str) -> str:
    """The same JSON, spaced and escaped as `text_of` does it."""
    return _write(_read(text))


def in_body(body: bytes) -> str:
    """The text of the field `action` in a request."""
    return _write(dict(_read(body))["action"])

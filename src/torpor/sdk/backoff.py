"""How long a call waits when the server's rate limit has turned it away."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

DEFAULT_PATIENCE = 300  # seconds, for a call that has no timeout


def retry_after(headers: Mapping[str, str]) -> int:
    """The header's seconds, within reason."""
    text = headers.get("retry-after", "")
    return min(max(int(text), 1), DEFAULT_PATIENCE) if text.isdecimal() and len(text) < 10 else 1


def delay(retry_after: float, attempt: int) -> float:
    """At least what the server asked for, and more by chance, so that refused calls spread out."""
    return retry_after + random.uniform(0, min(0.25 * 2 ** min(attempt, 5), 5))


def patience(*arguments: Any) -> float:
    """A call's own timeout, which its body or its query has under that name."""
    given = (each.get("timeout") for each in arguments if isinstance(each, Mapping))
    return next((each for each in given if isinstance(each, int | float)), DEFAULT_PATIENCE)

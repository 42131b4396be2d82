"""How long a call waits after the server's rate limit has refused it."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

DEFAULT_TIMEOUT = 300  # seconds, for a call that has no timeout


def retry_after(headers: Mapping[str, str]) -> int:
    """Read the Retry-After header as seconds, from 1 to `DEFAULT_TIMEOUT`."""
    text = headers.get("retry-after", "")
    return min(max(int(text), 1), DEFAULT_TIMEOUT) if text.isdecimal() and len(text) < 10 else 1


def delay(retry_after: float, attempt: int) -> float:
    """Return the seconds to wait: what the server asked for, plus jitter to spread refused calls out."""
    return retry_after + random.uniform(0, min(0.25 * 2 ** min(attempt, 5), 5))


def call_timeout(*arguments: Any) -> float:
    """Find a call's own `timeout` in its options, its body or its query."""
    given = (each.get("timeout") for each in arguments if isinstance(each, Mapping))
    return next((each for each in given if isinstance(each, int | float)), DEFAULT_TIMEOUT)

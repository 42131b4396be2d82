"""Durations and sizes as people write them."""

from __future__ import annotations

import math
import re

from torpor.errors import InvalidError

MIB = 1 << 20

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
_SPAN = re.compile(rf"{_NUMBER}\s*(ms|[smhdw])\s*", re.ASCII)
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b|i)?|(b))?", re.ASCII)


def parse_duration(value: str | float) -> float:
    """Seconds from a number, or from text such as `90`, `30m` or `1h30m`."""
    text = str(value).strip().lower()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if math.isfinite(value) and value >= 0:
            return float(value)
    elif re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    elif 0 < len(text) < 100 and not _SPAN.sub("", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    raise InvalidError(
        f"{text[:40]!r} is not a duration; write seconds, or a form such as 30m, 2h or 1h30m",
        code="invalid_duration",
    )


def parse_size(value: str | int, *, unit: int | None = None) -> int:
    """Bytes from text such as `512M` or `2GiB`, in powers of 1,024. A bare number needs a `unit`."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise InvalidError(
            f"{str(value)[:40]!r} is not a size; write a form such as 512M or 2GiB", code="invalid_size"
        )
    number, prefix, plain_bytes = match.groups()
    factor = 1 << 10 * ("kmgt".index(prefix) + 1) if prefix else 1 if plain_bytes else unit
    if factor is None and float(number):
        raise InvalidError(
            f"{number} has no unit; write {number}M for MiB, {number}G for GiB or {number}B for bytes",
            code="invalid_size",
        )
    return int(float(number) * (factor or 0))


def format_size(size: float) -> str:
    for name in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {name}" if name == "B" else f"{size:.1f} {name}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for name, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {name}"
    return f"{seconds * 1000:.0f} ms"

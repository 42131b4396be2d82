"""Put this sandbox to sleep, and return when something has woken it."""

from __future__ import annotations

import argparse
import os
import re
import time

from .. import local

_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|[smhdw]|$)\s*", re.ASCII)


def _duration(text: str) -> float:
    text = text.strip().lower()
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text[:100]))
    if not seconds or len(text) > 100 or _SPAN.sub("", text):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a duration; write seconds, 30m or 1h30m")
    return seconds


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor sleep", description=__doc__)
    parser.add_argument("time", nargs="?", type=_duration, help="wake by itself after this long")
    parser.add_argument("--wake-after", type=_duration, metavar="TIME", help="the same")
    parser.add_argument("--tier", choices=("memory", "disk", "archive"), default="memory")
    options = parser.parse_args(argv)
    # This process is inside the checkpoint. When that is restored, the key keeps it from sleeping again.
    params = {"key": os.urandom(16).hex(), "asked_at": time.time()}
    params |= {"tier": options.tier, "wake_after": options.wake_after or options.time}
    local.call("daemon", {"method": "sleep", "params": params})
    return 0

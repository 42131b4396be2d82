"""What the fuzzer calls. A target takes any bytes, and may raise only what it names as a proper refusal."""

import asyncio
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from torpor.errors import TorporError

TARGETS = {}
CUT = b"\n--\n"  # between the parts of an input that has several


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], object]
    seeds: tuple[bytes, ...]  # each must be accepted, so that fuzzing begins inside the parser
    refusal: type[Exception] | tuple[type[Exception], ...]

    def accepts(self, data):
        try:
            if asyncio.iscoroutine(work := self.check(data)):
                _loop().run_until_complete(asyncio.wait_for(work, 60))
        except TimeoutError:
            raise
        except self.refusal:
            return False
        return True


@functools.cache
def _loop():
    return asyncio.new_event_loop()


def target(*seeds, refusal=TorporError):
    def register(check):
        TARGETS[check.__name__] = Target(check, seeds, refusal)
        return check

    return register


def text(data):
    """As JSON can give it: lone surrogates too."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="replace")


def load():
    for name in ("channel", "files", "network", "stored", "written"):
        importlib.import_module(f"{__name__}.{name}")
    return TARGETS

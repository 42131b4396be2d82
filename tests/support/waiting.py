"""Bounded waits, and checks on errors."""

import contextlib
import time

import pytest

from torpor import TorporError


def until(probe, seconds=60, every=0.05):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(every)
    return value


@contextlib.contextmanager
def refused(code):
    with pytest.raises(TorporError) as caught:
        yield caught
    assert caught.value.code == code, caught.value

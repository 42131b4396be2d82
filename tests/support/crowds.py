"""The timer slack of gVisor's kernels, which must follow their number whoever runs the daemon."""

import contextlib
import os
from pathlib import Path

from support.waiting import until
from torpor import Sandbox


def _slacks(home):
    found = set()
    for keeper in home.keepers().values():
        for pid in Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split():
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox"):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                        found.add(int(Path(f"/proc/{thread}/timerslack_ns").read_text()))
    return found


def check_a_crowd(home):
    """For a home with no pool and no guest."""
    home.stop_daemon()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # which the daemon inherits, so that five are a crowd
    try:
        home.start_daemon()
    finally:
        os.sched_setaffinity(0, cores)
    forks = (source := Sandbox.create()).fork(4)
    assert _slacks(home) == {2_000_000}
    assert [fork.exec("sleep 0.01; echo awake").stdout for fork in forks] == ["awake\n"] * 4
    for fork in forks:
        fork.terminate()
    until(lambda: len(home.keepers()) == 1)
    assert _slacks(home) == {50_000}
    source.terminate()

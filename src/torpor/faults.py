"""Named points between the steps of an operation, where a test can make the daemon die.

With `TORPOR_FAULTS` naming a folder, a file in it called like a point kills the process there, once.
"""

from __future__ import annotations

import os
import signal

_FOLDER = os.environ.get("TORPOR_FAULTS")


def point(name: str) -> None:
    if _FOLDER:
        try:
            os.unlink(os.path.join(_FOLDER, name))
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

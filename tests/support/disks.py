"""A home on a small disk, and filling that."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from support.homes import TORPOR
from support.waiting import until
from torpor.sdk.client import connect
from torpor.sdk.transport import finish


@contextlib.contextmanager
def on_a_small_disk(home):
    """A daemon whose home is a tmpfs in a mount namespace of its own. Yields that home as seen from here."""
    home.path.mkdir()
    script = 'mount -t tmpfs -o size=1g disk "$TORPOR_HOME" && exec "$@"'
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    with subprocess.Popen([*unshare, "sh", "-c", script, "sh", *TORPOR, "serve"]) as daemon:
        try:
            inside = Path(f"/proc/{daemon.pid}/root{home.path}")
            until((inside / "daemon.sock").exists)
            os.environ["TORPOR_URL"] = f"unix://{inside}/daemon.sock"
            yield inside
        finally:
            daemon.kill()


def fill(folder, leave):
    """Waits for the pool first, which takes space as it fills."""
    until(lambda: not finish(connect(blocking=True).json("GET", "/daemon"))["pool"]["filling"])
    with (folder / "filler").open("ab", 0) as file:
        with pytest.raises(OSError, match="No space"):  # others write too, so the free space is not known
            for _ in range(2048):
                file.write(bytes(1 << 20))
        file.truncate(file.tell() - leave)

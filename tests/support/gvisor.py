"""The build of gVisor that the tests run on: Debian's, unless `TORPOR_RUNSC` names another."""

import functools
import os
import tempfile
from pathlib import Path

from torpor import config
from torpor.runtime.gvisor import Gvisor
from torpor.toolchain.runsc import builds

# Never the default, `release`, which would dial gVisor's own host.
os.environ.update(config.with_absolute_paths({"TORPOR_RUNSC": os.environ.get("TORPOR_RUNSC") or "debian"}))
RUNSC = os.environ["TORPOR_RUNSC"]
_CACHE = config.cache()


@functools.cache
def artifact():
    with tempfile.TemporaryDirectory() as folder:
        return Gvisor(Path(folder), _CACHE).obtain(None)


def is_recent():
    """Whether it is of August 2026 or later. Tests of what differs expect one outcome from each kind."""
    return builds.build_of(artifact().path).is_at_least("20260721")


def other_warning(info):
    """A sandbox's warning without the part about its build's flaws, which comes last."""
    return (info.warning or "").partition("it runs on ")[0].removesuffix("; ") or None

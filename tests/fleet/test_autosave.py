"""In a fleet, a running sandbox's saved files are in shared storage."""

import os

import pytest
from support.autosaves import saved
from support.waiting import until

pytestmark = pytest.mark.slow


def test_a_lost_hosts_sandbox_starts_elsewhere_with_its_files(fleet):
    fleet["a"].stop()
    fleet["a"].start(TORPOR_AUTOSAVE="1s")
    sandbox, files = fleet.create_on("a"), {"large": os.urandom(3 << 20), "small": b"work"}
    for name, data in files.items():  # the second save shares the first one's segment
        sandbox.files.write(name, data)
        saved(sandbox)

    fleet["a"].lose()
    sandbox = fleet.through("b", sandbox)
    until(lambda: sandbox.info().state == "failed")
    info = sandbox.start()
    assert info.host == "b" and "its files as they were at" in info.warning
    assert {name: sandbox.files.read(name) for name in files} == files
    saved(sandbox)

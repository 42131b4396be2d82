"""Waiting for a background save, crashing, and what every runtime's saves must hold."""

import json
import time
from pathlib import Path

from support.programs import shell
from support.waiting import until

QUICK = {"TORPOR_AUTOSAVE": "1s"}


def saved(sandbox):
    """Wait until the files are saved as they are now, or later. It makes a change, to be sure of a save."""
    now = time.time()
    shell(sandbox, "date +%N > /tmp/mark")
    saved_since(sandbox, now)


def saved_since(sandbox, moment):
    until(lambda: (sandbox.info().files_saved_at or 0) > moment, 240)


def crash_and_start(home, sandbox):
    home.kill_guest(sandbox)
    until(lambda: sandbox.info().state == "failed")
    return sandbox.start()


def _install(sandbox, name):
    sandbox.files.upload(Path(__file__).with_name("guest_programs") / name, f"/tmp/{name}")
    return f"python3 /tmp/{name}"


def survives_random_changes(home, sandbox, seed, rounds):
    churn = _install(sandbox, "churn.py")
    for number in range(rounds):
        shell(sandbox, f"{churn} {seed}/{number}", user="root")
        saved(sandbox)
    before = json.loads(shell(sandbox, churn, user="root"))
    crash_and_start(home, sandbox)
    assert len(before) > 10 and json.loads(shell(sandbox, churn, user="root")) == before


def survives_writers_that_never_stop(home, sandbox, saves=2):
    writers = _install(sandbox, "writers.py")
    sandbox.spawn(f"{writers} run")
    until(lambda: sandbox.exec("test -s z.log -a -s pages -a -s bank.db").exit_code == 0, every=0.3)
    for _ in range(saves):
        saved(sandbox)
    assert not (noticed := shell(sandbox, "cat noticed 2> /dev/null; true")), noticed
    crash_and_start(home, sandbox)
    sound = {"integrity": [["ok"]], "accounts": [2000, 0, 1], "pages": True, "logs": True}
    assert json.loads(shell(sandbox, f"{writers} check")) == sound

"""repair, backup and restore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torpor import config
from torpor.cli import output
from torpor.cli.app import Json, app
from torpor.errors import ConflictError, InvalidError


def _own_home(doing: str) -> Path:
    from torpor.sdk import local

    if config.text("url") is not None:
        message = f"only the host's owner can {doing}; run this on the host itself, without TORPOR_URL"
        raise InvalidError(message, code="local_only")
    local.require_linux()
    return config.home()


@contextlib.contextmanager
def _without_daemon(home: Path, *, stop: bool = False) -> Iterator[None]:
    """Within this block no daemon runs in the home. With `stop`, one that a client started is stopped."""
    import fcntl

    from torpor import wire
    from torpor.sdk import local

    with local.turn_to_start(home), (home / wire.LOCK).open("a") as lock:
        if stop and local.started_by_a_client(home):
            local.stop_daemon(home)
        if wire.daemon_pid(home):
            message = f"a daemon runs in {home}; `torpor daemon stop` ends it and keeps its sandboxes"
            raise ConflictError(message, code="daemon_running")
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _list(heading: str, lines: list[str]) -> None:
    if lines:
        print(f"{heading}:", *(f"  {output.printable(line)}" for line in lines), sep="\n")


@app.command()
def repair(as_json: Json = False) -> None:
    """Rebuild records that are lost, damaged or out of date. Deletes nothing, and guests go on."""
    home = _own_home("repair it")
    from torpor.core.repair import repairing

    with _without_daemon(home, stop=True):
        done = repairing.repair(home, config.cache())
    if as_json:
        return output.print_json(done)
    held = f"{done.sandboxes} sandboxes and {done.checkpoints} named checkpoints"
    if done.changed:
        print(f"rebuilt the records from {done.source or 'what is stored'}: {held}")
    else:
        print(f"the records need no repair: {held}")
    _list("added from what is stored", done.added)
    _list("could not bring back", done.lost)
    if done.set_aside:
        print(f"the former records are in {done.set_aside}")

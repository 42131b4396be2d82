"""repair, backup and restore."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from torpor import config
from torpor.cli import output, transfer_progress
from torpor.cli.app import Json, app, request
from torpor.errors import ConflictError, InvalidError
from torpor.units import format_size


def _own_home(doing: str) -> Path:
    from torpor.sdk import local

    if config.text("url") is not None:
        message = f"only the host's owner can {doing}; run this on the host itself, without TORPOR_URL"
        raise InvalidError(message, code="local_only")
    local.require_linux()
    return config.home()


@contextlib.contextmanager
def _without_daemon(home: Path, *, stop: bool = False) -> Iterator[None]:
    """Keep any daemon out of the home inside the block. With `stop`, one that a client started is stopped."""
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
    """Rebuild records that are lost, damaged or out of date.

    It deletes nothing, and sandboxes keep running.
    """
    home = _own_home("repair it")
    from torpor.features.repair import repairing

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


class _Daemon:
    """What a backup asks of the home's daemon."""

    def __init__(self) -> None:
        found = request("GET", "/backup")
        self.key_check: str = found["key_check"]
        self.archive_url: str = found["archive_url"]

    def while_prepared(self, work: Callable[[], None]) -> list[str]:
        from torpor.sdk.client import connect
        from torpor.sdk.transport import finish

        async def run() -> list[str]:
            async with connect(blocking=True).stream("POST", "/backup/prepare", {}) as reply:
                line = b""
                while not line.endswith(b"\n") and (piece := await reply.piece()):
                    line += piece
                work()
                return list(json.loads(line)["problems"])

        return finish(run())

    def fetch(self, checkpoint_id: str) -> None:
        request("POST", "/backup/fetch", {"checkpoint": checkpoint_id})


def _warn(problems: list[str]) -> None:
    for problem in problems:
        print(f"warning: {output.printable(problem)}", file=sys.stderr)


@app.command()
def backup(
    place: Annotated[str, typer.Argument(metavar="TARGET", help="A folder, or s3://BUCKET/PREFIX.")],
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Encrypt with the operator key, and leave that key out.")
    ] = False,
    keep: Annotated[
        int, typer.Option(min=1, metavar="N", help="Delete all but the newest N backups there.")
    ] = 3,
    verify: Annotated[
        bool, typer.Option("--verify/--no-verify", help="Read back what is there before relying on it.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Back up the whole host, with its operator key, while it runs. Exits with 1 if anything is left out."""
    home = _own_home("back it up")
    from torpor.features.backup import target, writing

    url = target.url_of(place)
    done = writing.back_up(home, url, _Daemon(), encrypt=encrypt, keep=keep, read_back=verify)
    held = f"{done.sandboxes} sandboxes, {done.checkpoints} checkpoints, {done.volumes} volumes"
    output.report(done, as_json, f"backup {done.name} in {url}: {held}; wrote {format_size(done.new_bytes)}")
    if not as_json and done.holds_key:
        print("It holds the operator key, unencrypted: whoever can read it has every secret. See --encrypt.")
    elif not as_json:
        print("It does not hold the operator key, and cannot be restored without it: keep a copy elsewhere.")
    _warn([*(f"earlier backups: {each}" for each in done.damage), *done.problems])
    raise typer.Exit(1 if done.problems else 0)


@app.command()
def restore(
    place: Annotated[str, typer.Argument(metavar="SOURCE", help="What `torpor backup` was given.")],
    name: Annotated[str | None, typer.Option(help="Which backup. By default the newest.")] = None,
    as_json: Json = False,
) -> None:
    """Restore a backup into an empty TORPOR_HOME."""
    home = _own_home("restore it")
    from torpor.features.backup import restoring, target

    url = target.url_of(place)
    restoring.refuse_unless_empty(home)
    with _without_daemon(home), transfer_progress.bar("restoring") as show:
        done = restoring.restore(home, url, name, lambda done, total: show(done, total=total))
    held = f"{done.sandboxes} sandboxes, {done.checkpoints} checkpoints, {done.volumes} volumes"
    output.report(done, as_json, f"restored {done.name} into {home}: {held}")
    if not as_json:
        _list("these were running, and `torpor start` gives each its saved files", done.were_running)
    _warn([f"this backup lacks {each}" for each in done.problems])

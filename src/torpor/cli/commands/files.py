"""cp and diff."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, SandboxRef, app
from torpor.errors import InvalidError
from torpor.units import format_size

if TYPE_CHECKING:
    from torpor.sdk.blocking import Sandbox

_MARKS = {"added": "A", "modified": "M", "removed": "D"}


def _side(argument: str) -> tuple[Sandbox | None, str]:
    if named := re.fullmatch(r"([A-Za-z0-9][\w.-]*):(.*)", argument, re.DOTALL):
        return torpor.Sandbox.get(named[1]), named[2] or "."
    return None, argument


def _is_folder(sandbox: Sandbox | None, path: str, user: str | None) -> bool:
    if sandbox is None:
        return os.path.isdir(path)
    if not sandbox.files.exists(path, user=user):
        return False
    found = sandbox.files.stat(path, user=user)
    return "folder" in (found.type, found.target_type)


@contextlib.contextmanager
def _bar(title: str, shown: bool) -> Iterator[Callable[[int, int | None], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), disable=not shown) as bar:
        task = bar.add_task(output.printable(title)[-40:], total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A local path, SANDBOX:PATH, or - for standard input.")],
    target: Annotated[str, typer.Argument(help="A local path, SANDBOX:PATH, or - for standard output.")],
    user: Annotated[str | None, typer.Option("--user", "-u", help="Who owns what is made.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing.")] = False,
    progress: Annotated[bool | None, typer.Option(help="By default, shown on a terminal.")] = None,
    recursive: Annotated[bool, typer.Option("-r", "-R", "-a", hidden=True)] = True,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Copy a file or a folder into or out of a sandbox.

    As with cp, a target that is a folder receives the source under its name. FOLDER/. means its contents.
    """
    (origin, source), (destination, target) = _side(source), _side(target)
    if (origin is None) == (destination is None):
        raise InvalidError("write exactly one of the two paths as SANDBOX:PATH, and a local a:b as ./a:b")
    if origin and target == "-":
        sys.stdout.buffer.writelines(origin.files.stream(source, user=user))
        return
    name, sent = os.path.basename(source.rstrip("/")), 0
    if source != "-" and name not in ("", ".", "..", "~") and _is_folder(destination, target, user):
        target = os.path.join(target, name)
    with _bar(name, sys.stderr.isatty() and not quiet if progress is None else progress) as show:

        def count(done: int, total: int | None) -> None:
            nonlocal sent
            show(sent := done, total)

        if origin:
            origin.files.download(source, target, progress=count, user=user)
        elif destination and source == "-":
            made = destination.files.write(target, sys.stdin.buffer, user=user, idempotency_key=key)
            target, sent = made.path, made.size
        elif destination:
            target = destination.files.upload(
                source, target, progress=count, user=user, idempotency_key=key
            ).path
    if not quiet:
        output.report({"path": target, "bytes": sent}, as_json, f"copied {format_size(sent)} to {target}")


@app.command()
def diff(
    sandbox: SandboxRef,
    checkpoint: Annotated[str | None, typer.Argument(help="An id or a name. By default, the newest.")] = None,
    to: Annotated[str | None, typer.Argument(help="A second checkpoint. By default, the present.")] = None,
    under: Annotated[str, typer.Option(metavar="PATH", help="Look only here.")] = "/",
    as_json: Json = False,
) -> None:
    """List the files that changed since a checkpoint. A is added, M modified and D removed."""
    found = torpor.Sandbox.get(sandbox)
    if checkpoint is None:
        if not (taken := [each for each in found.checkpoints() if each.kind == "manual"]):
            raise InvalidError(
                f"{found.id} has no checkpoint to compare with; take one with `torpor checkpoint`"
            )
        checkpoint = taken[-1].id
    changes = found.diff(checkpoint, to, under=under)
    if as_json:
        return output.print_json(changes)
    for change in changes:
        print(_MARKS[change.kind], output.printable(change.path) + "/" * (change.type == "folder"))

"""events and usage."""

from __future__ import annotations

import json
from typing import Annotated

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, SandboxRef, app


@app.command()
def events(
    sandbox: SandboxRef,
    after: Annotated[int, typer.Option(help="Only those after the event with this id.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: Json = False,
) -> None:
    """Print what has happened to a sandbox, a line each."""
    for event in torpor.Sandbox.get(sandbox).events(after, follow):
        line = (
            f"{event.id:>6}  {output.moment(event.at)}  {event.kind}  {event.actor}  {json.dumps(event.data)}"
        )
        output.report(event, as_json, line)


@app.command()
def usage(sandbox: SandboxRef, as_json: Json = False) -> None:
    """Show what the meter has counted."""
    found = torpor.Sandbox.get(sandbox).usage()
    if as_json:
        return output.print_json(found)
    output.fields(vars(found))

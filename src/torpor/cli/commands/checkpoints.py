"""checkpoint, commit, history and rollback."""

from __future__ import annotations

from typing import Annotated

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, SandboxRef, app, request
from torpor.errors import InvalidError
from torpor.units import format_size


@app.command()
def checkpoint(
    sandbox: Annotated[str | None, typer.Argument(metavar="SANDBOX")] = None,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A named one outlives its sandbox.")
    ] = None,
    named: Annotated[str | None, typer.Option("--name", help="The same as NAME.")] = None,
    memory: Annotated[bool, typer.Option(help="With --no-memory, keep the files alone.")] = True,
    delete: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Delete this one; with SANDBOX, only its own.")
    ] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Take a checkpoint and print its id, or delete one."""
    from torpor.sdk.values import segment

    if delete is not None:
        owner = "" if sandbox is None else f"/sandboxes/{segment(sandbox)}"
        gone = request("DELETE", f"{owner}/checkpoints/{segment(delete)}", key=key)
        return output.report(gone, as_json, f"{gone['id']} is deleted")
    if sandbox is None:
        raise InvalidError("name the sandbox to take a checkpoint of, or give --delete")
    made = torpor.Sandbox.get(sandbox).checkpoint(named or name, memory, idempotency_key=key)
    output.report(made, as_json, made.id)


@app.command()
def commit(
    sandbox: SandboxRef,
    name: Annotated[str, typer.Argument(metavar="NAME", help="It replaces any image of this name.")],
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make an image of a sandbox's files. The sandbox goes on."""
    image = torpor.Sandbox.get(sandbox).commit(name, idempotency_key=key)
    output.report(image, as_json, image.name)


@app.command()
def history(
    sandbox: Annotated[str | None, typer.Argument(metavar="[SANDBOX]")] = None, as_json: Json = False
) -> None:
    """List a sandbox's checkpoints, or all the named ones."""
    own = None if sandbox is None else torpor.Sandbox.get(sandbox).last_info
    found = request("GET", f"/sandboxes/{own.id}/checkpoints" if own else "/checkpoints")
    if as_json:
        return output.print_json(found)
    rows = [
        (
            "*" if own and own.checkpoint_id == each["id"] else "",
            *(each[field] for field in ("id", "name", "kind", "parent_id", "sandbox_id")),
            "memory and files" if each["memory"] else "files",
            format_size(each["size_bytes"]),
            format_size(each["added_bytes"]),
            output.local_time(each["created_at"]),
        )
        for each in found
    ]
    output.table(("", "ID", "NAME", "KIND", "PARENT", "SANDBOX", "HOLDS", "SIZE", "ADDED", "TAKEN"), rows)


@app.command()
def rollback(
    sandbox: SandboxRef,
    target: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="An id or a name.")],
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Return a sandbox to a checkpoint. Its present state is first saved as another."""
    info = torpor.Sandbox.get(sandbox).rollback(target, idempotency_key=key)
    output.report(info, as_json, f"{info.id} runs on from {info.checkpoint_id}")

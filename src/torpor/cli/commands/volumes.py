"""torpor volume."""

from __future__ import annotations

from typing import Annotated

import typer

from torpor.cli import output
from torpor.cli.app import Json, Key, group, request

volume = group("volume", "Named folders that outlive sandboxes.")
Name = Annotated[str, typer.Argument(metavar="NAME")]


@volume.command()
def create(
    name: Name,
    if_exists: Annotated[str, typer.Option(metavar="error|get")] = "error",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make an empty volume. Mount it with `torpor create --volume /data=NAME`."""
    made = request("POST", "/volumes", {"name": name, "if_exists": if_exists}, key=key)
    output.report(made, as_json, made["name"])


@volume.command("ls", hidden=True)
@volume.command("list")
def list_(as_json: Json = False) -> None:
    """List the volumes and the sandboxes that have them."""
    found = request("GET", "/volumes")
    if as_json:
        return output.print_json(found)
    rows = [(v["name"], v["writer"], len(v["readers"]), output.moment(v["created_at"])) for v in found]
    output.table(("NAME", "WRITER", "READERS", "CREATED"), rows)


@volume.command()
def show(name: Name, as_json: Json = False) -> None:
    """Show one volume."""
    from torpor.sdk.values import segment

    found = request("GET", f"/volumes/{segment(name)}")
    (output.print_json if as_json else output.fields)(found)


@volume.command("delete", hidden=True)
@volume.command("rm")
def remove(name: Name, key: Key = None, as_json: Json = False) -> None:
    """Delete a volume and its files for good."""
    from torpor.sdk.values import segment

    gone = request("DELETE", f"/volumes/{segment(name)}", key=key)
    output.report(gone, as_json, f"{gone['name']} is deleted")

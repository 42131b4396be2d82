"""torpor volume."""

from __future__ import annotations

from typing import Annotated

import typer

from torpor.cli import output
from torpor.cli.app import Json, Key, group, megabytes, request
from torpor.units import MIB, format_size

volume = group("volume", "Named folders that outlive sandboxes.")
Name = Annotated[str, typer.Argument(metavar="NAME")]
_SIZE = "--size", "--size-mb"


@volume.command()
def create(
    name: Name,
    size: Annotated[
        str | None, typer.Option(*_SIZE, metavar="SIZE", help="In MiB, or with a unit. Default: 10G.")
    ] = None,
    if_exists: Annotated[str, typer.Option(metavar="error|get")] = "error",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make an empty volume. Mount it with `torpor create --volume /data=NAME`."""
    sized = {} if size is None else {"size_mb": megabytes(size)}
    made = request("POST", "/volumes", {"name": name, "if_exists": if_exists, **sized}, key=key)
    output.report(made, as_json, made["name"])


@volume.command()
def update(
    name: Name,
    size: Annotated[str, typer.Option(*_SIZE, metavar="SIZE", help="In MiB, or with a unit.")],
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Change a volume's size, also while it is mounted."""
    from torpor.sdk.values import segment

    changed = request("PATCH", f"/volumes/{segment(name)}", {"size_mb": megabytes(size)}, key=key)
    output.report(changed, as_json, f"{changed['name']} is updated")


@volume.command()
def usage(name: Name, as_json: Json = False) -> None:
    """Show how much of a volume's size is taken."""
    from torpor.sdk.values import segment

    found = request("GET", f"/volumes/{segment(name)}/usage")
    output.report(found, as_json, format_size(found["used_bytes"]))


@volume.command("ls", hidden=True)
@volume.command("list")
def list_(as_json: Json = False) -> None:
    """List the volumes and the sandboxes that have them."""
    found = request("GET", "/volumes")
    if as_json:
        return output.print_json(found)
    rows = [
        (
            v["name"],
            v.get("size_mb") and format_size(v["size_mb"] * MIB),
            v["writer"],
            len(v["readers"]),
            output.local_time(v["created_at"]),
        )
        for v in found
    ]
    output.table(("NAME", "SIZE", "WRITER", "READERS", "CREATED"), rows)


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

"""key create, list and revoke."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from torpor.cli import output
from torpor.cli.app import Json, Key, group, request
from torpor.errors import InvalidError
from torpor.units import parse_duration

keys = group("key", "Make, list and revoke API keys.")

Project = Annotated[str | None, typer.Option("--project", "-p", metavar="NAME")]


def _listed(entries: list[str] | None) -> list[str]:
    return [part.strip() for entry in entries or () for part in entry.split(",") if part.strip()]


@keys.command()
def create(
    name: Annotated[str | None, typer.Argument(help="Events show it as their actor.")] = None,
    named: Annotated[str | None, typer.Option("--name", hidden=True)] = None,
    role: Annotated[str, typer.Option(help="admin, agent or reviewer.")] = "admin",
    project: Project = None,
    expires_in: Annotated[
        str | None, typer.Option("--expires-in", "--expires", "--ttl", metavar="TIME", help="Such as 30d.")
    ] = None,
    egress: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RULE",
            help="The most that an agent key's sandboxes may reach. Can be repeated. Default: the internet.",
        ),
    ] = None,
    no_egress: Annotated[
        bool, typer.Option("--no-egress", help="An agent key's sandboxes reach nothing.")
    ] = False,
    secrets: Annotated[
        list[str] | None,
        typer.Option("--secret", "--secrets", metavar="NAME", help="For an agent key. Can be repeated."),
    ] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    if egress and no_egress:
        raise InvalidError("give --egress or --no-egress, not both")
    body = {
        "name": named if name is None else name,
        "role": role.lower(),
        "project": project,
        "expires_in": None if expires_in is None else parse_duration(expires_in),
        "egress": _listed(egress) if egress or no_egress else None,
        "secrets": _listed(secrets),
    }
    made = request("POST", "/keys", body, key=key)
    output.report(made, as_json, made["key"])
    if not as_json:
        about = f"{made['name']} is an API key with the role {made['role']} in the project {made['project']}"
        print(output.printable(f"{about}. Keep it now: it cannot be shown again."), file=sys.stderr)


@keys.command("ls", hidden=True)
@keys.command("list")
def list_keys(project: Project = None, as_json: Json = False) -> None:
    """List keys, the expired and revoked ones too."""
    found = request("GET", "/keys", params={"project": project})
    if as_json:
        return output.print_json(found)
    rows = [
        (
            *(key[field] for field in ("id", "name", "project", "role", "status")),
            *(key[field] and output.local_time(key[field]) for field in ("expires_at", "last_used_at")),
            None if key["egress"] is None else ",".join(key["egress"]) or "nothing",
            ",".join(key["secrets"]) or None,
        )
        for key in found
    ]
    output.table(("ID", "NAME", "PROJECT", "ROLE", "STATUS", "EXPIRES", "USED", "CEILING", "SECRETS"), rows)


@keys.command()
def revoke(
    reference: Annotated[str, typer.Argument(metavar="KEY", help="An id, a name or the key itself.")],
    project: Project = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Revoke a key at once. Its sandboxes stay."""
    from torpor.sdk.values import segment

    revoked = request("DELETE", f"/keys/{segment(reference)}", params={"project": project}, key=key)
    output.report(revoked, as_json, f"revoked {revoked['name']}")

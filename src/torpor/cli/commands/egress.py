"""egress and secret."""

from __future__ import annotations

import sys
from typing import Annotated, Any, cast

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, SandboxRef, app, group
from torpor.errors import InvalidError

secret = group("secret", "Store credentials that sandboxes can use and cannot read.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
_MAX_INPUT_BYTES = 1 << 16


@app.command()
def egress(
    sandbox: SandboxRef,
    rules: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RULE]...", help="Replace the rules: HOST, *.HOST, IP or CIDR, with any :PORT."
        ),
    ] = None,
    add: Annotated[
        list[str] | None, typer.Option("--add", "--allow", metavar="RULE", help="Add one.")
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="RULE", help="Take one away.")] = None,
    nothing: Annotated[bool, typer.Option("--none", help="Allow nothing.")] = False,
    everything: Annotated[bool, typer.Option("--open", help="Drop the rules: the internet is open.")] = False,
    unlisted: Annotated[str | None, typer.Option(metavar="deny|ask", help="For any other host.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Show or change where a sandbox may connect."""
    if rules == ["none"]:
        rules, nothing = None, True
    if nothing + everything + bool(rules or add or remove) > 1:
        raise InvalidError("give rules, --none or --open, and only one of them")
    found = torpor.Sandbox.get(sandbox)
    info = found.last_info
    if rules or add or remove or nothing or everything or unlisted:
        wanted = None if everything else [] if nothing else rules or info.egress
        if add or remove:
            wanted = _without([*(wanted or ()), *(add or ())], remove or [])
        info = found.set_egress(wanted, cast(Any, unlisted) or info.unlisted, idempotency_key=key)
    if as_json:
        return output.print_json({"id": info.id, "egress": info.egress, "unlisted": info.unlisted})
    if info.egress is None:
        return print("open to the internet")
    for rule in info.egress:
        print(output.printable(rule))
    if info.unlisted == "ask" or not info.egress:
        print("any other host asks for approval" if info.unlisted == "ask" else "nothing is allowed")


def _without(rules: list[str], unwanted: list[str]) -> list[str]:
    from torpor.network.rules import Rule

    kept = [str(Rule.parse(rule)) for rule in rules]
    for entry in unwanted:
        if (rule := str(Rule.parse(entry))) not in kept:
            raise InvalidError(
                f"it has no rule {rule!r}; `torpor egress SANDBOX` lists them", code="invalid_rule"
            )
        kept = [each for each in kept if each != rule]
    return kept


@secret.command("set")
def set_secret(
    name: Name,
    value: Annotated[
        str | None, typer.Argument(metavar="[VALUE]", help="Better left out: it is then read from stdin.")
    ] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            "--hosts",
            metavar="HOST",
            help="Where it is sent. Can be repeated. Without it, only the value changes.",
        ),
    ] = None,
    header: Annotated[str, typer.Option(help="The header that carries it.")] = "Authorization",
    basic_user: Annotated[str | None, typer.Option(help="Send it as this user's Basic password.")] = None,
    env: Annotated[str | None, typer.Option(help="The variable that holds the placeholder.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Store or rotate a secret."""
    given: str | bytes
    if value not in (None, "-"):
        given = value or ""
    elif sys.stdin.isatty():
        given = typer.prompt("Value", hide_input=True, err=True)
    else:
        given = sys.stdin.buffer.read(_MAX_INPUT_BYTES)
    each = hosts and [host for entry in hosts for host in entry.split(",")]
    made = torpor.Secret.set(name, given, each or None, header, basic_user, env, idempotency_key=key)
    output.report(made, as_json, f"{made.name} goes to {', '.join(made.hosts)}")


@secret.command("ls", hidden=True)
@secret.command("list")
def list_secrets(as_json: Json = False) -> None:
    """List the secrets, without their values."""
    found = torpor.Secret.list()
    if as_json:
        return output.print_json(found)
    rows = [(s.name, ",".join(s.hosts), s.header, s.env, output.local_time(s.updated_at)) for s in found]
    output.table(("NAME", "HOSTS", "HEADER", "ENV", "SET"), rows)


@secret.command("delete", hidden=True)
@secret.command("rm")
def remove_secret(name: Name, key: Key = None, as_json: Json = False) -> None:
    """Delete a secret. Sandboxes that name it go on without it."""
    torpor.Secret.delete(name, idempotency_key=key)
    output.report({"name": name, "deleted": True}, as_json, f"{name} is deleted")

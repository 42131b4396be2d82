"""torpor hosts, torpor quota and torpor fleet."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from torpor.cli import output
from torpor.cli.app import Json, app, group, request
from torpor.errors import InvalidError
from torpor.units import format_size, parse_size

hosts = typer.Typer(help="List a fleet's hosts, or drain one.", rich_markup_mode=None)
app.add_typer(hosts, name="hosts")
quota = group("quota", "The most that a project may run and store.")
fleet = group("fleet", "Try a fleet on this machine, or print its Nomad job.")

HostName = Annotated[str | None, typer.Argument(metavar="[HOST]", help="By default, the one that answers.")]
Project = Annotated[str | None, typer.Option(metavar="NAME", help="By default, the key's own.")]


@hosts.callback(invoke_without_command=True)
def _hosts(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_(as_json)


@hosts.command("ls", hidden=True)
@hosts.command("list")
def list_(as_json: Json = False) -> None:
    """List the hosts."""
    found = request("GET", "/hosts")
    if as_json:
        return output.print_json(found)
    rows = [
        (
            h["name"],
            h["state"],
            h["sandboxes"],
            h["guests"],
            format_size(h["free_bytes"]),
            ",".join(h["runtimes"]),
            h["url"],
        )
        for h in found
    ]
    output.table(("NAME", "STATE", "SANDBOXES", "GUESTS", "FREE", "RUNTIMES", "URL"), rows)


def _drain_path(name: str | None) -> str:
    from torpor.sdk.values import segment

    return f"/hosts/{segment(name or request('GET', '/daemon')['host'])}/drain"


@hosts.command()
def drain(name: HostName = None, as_json: Json = False) -> None:
    """Migrate a host's sandboxes to other hosts, with their processes alive.

    Exits with 1 if any cannot go.
    """
    done = request("POST", _drain_path(name))
    lines = [f"{each['sandbox_id']} moved to {each['host']}" for each in done["moved"]]
    lines += [f"{each['sandbox_id']} cannot move: {each['reason']}" for each in done["stuck"]]
    last = f"{done['host']} takes no more sandboxes until `torpor hosts undrain {done['host']}` or a restart"
    if as_json:
        output.print_json(done)
    else:
        print(*map(output.printable, [*lines, last]), sep="\n")
    if done["stuck"]:
        raise typer.Exit(1)


@hosts.command()
def undrain(name: HostName = None, as_json: Json = False) -> None:
    """Let a drained host take sandboxes again."""
    done = request("DELETE", _drain_path(name))
    output.report(done, as_json, f"{done['host']} is {done['state']}")


def _print_quota(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return output.print_json(found)
    rows = []
    for field in ("running", "memory_bytes", "stored_bytes"):
        spell, most = str if field == "running" else format_size, found["quota"][field]
        rows.append(
            (
                field.removesuffix("_bytes"),
                spell(found["used"][field]),
                "none" if most is None else spell(most),
            )
        )
    output.table((found["project"].upper(), "USED", "QUOTA"), rows)


@quota.command()
def show(project: Project = None, as_json: Json = False) -> None:
    """Show a project's quota, and how much of it is used."""
    _print_quota(request("GET", "/quota", params={"project": project}), as_json)


def _count(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit()):
        raise InvalidError(f"--running takes a whole number or `none`, not {text[:80]!r}")
    return int(text)


@quota.command("set")
def set_(
    project: Project = None,
    running: Annotated[str | None, typer.Option(metavar="COUNT", help="Running sandboxes.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Their memory, such as 64GiB.")] = None,
    stored: Annotated[str | None, typer.Option(metavar="SIZE", help="Checkpoints, such as 1TiB.")] = None,
    as_json: Json = False,
) -> None:
    """Change a project's quota. The value `none` removes a limit."""
    body: dict[str, object] = {"project": project}
    for field, text in (("running", running), ("memory_bytes", memory), ("stored_bytes", stored)):
        if text is not None and text.strip().lower() == "none":
            body[field] = None
        elif text is not None:
            body[field] = _count(text) if field == "running" else parse_size(text)
    _print_quota(request("PATCH", "/quota", body), as_json)


@fleet.command()
def up(
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where to keep it. By default it is removed when it stops.")
    ] = None,
    count: Annotated[int, typer.Option("--hosts", min=1, max=16, help="How many hosts.")] = 3,
    as_json: Json = False,
) -> None:
    """Run PostgreSQL, SeaweedFS and three hosts under Nomad on this machine, until Ctrl-C."""
    import json
    import shlex

    from torpor.sdk.local import require_linux

    require_linux()
    from torpor.daemon.local_fleet import fleet as local_fleet

    def ready(variables: dict[str, str]) -> None:
        exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
        print(json.dumps(variables) if as_json else exports, flush=True)

    local_fleet.run(folder, count, ready, lambda step: typer.echo(step, err=True))


@fleet.command()
def job() -> None:
    """Print the Nomad job specification."""
    from torpor.daemon.local_fleet import JOB

    print(JOB.read_text(), end="")

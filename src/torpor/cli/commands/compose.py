"""torpor compose."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, group
from torpor.cli.commands.sandboxes import Egress, settings
from torpor.errors import ConflictError, NotFoundError

compose = group("compose", "Run a Compose file's services as a group.")
File = Annotated[Path, typer.Option("--file", "-f", help="The Compose file, or its folder.")]
Name = Annotated[
    str | None,
    typer.Option(
        "--project-name", "--name", "-p", help="The group's name. Default: the file's, or its folder's."
    ),
]
_HERE = Path()


def _name(file: Path, name: str | None) -> str:
    from torpor.compose.project import name_of

    return name or name_of(file.absolute())


@compose.command()
def up(
    file: File = _HERE,
    name: Name = None,
    profiles: Annotated[list[str] | None, typer.Option("--profile", help="Can be repeated.")] = None,
    egress: Egress = None,
    _detach: Annotated[bool, typer.Option("--detach", "-d", "--wait", hidden=True)] = False,  # it always does
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Build and start the services, and return when they are healthy."""
    from torpor.compose.project import load
    from torpor.sdk.compose import DIGEST, STARTED, digest

    project = load(file.absolute(), profiles=profiles or ())
    try:
        made = torpor.Group.get(name := name or project.name)
    except NotFoundError:
        options = settings(egress=egress, profiles=profiles, idempotency_key=key)
        made = torpor.Group.from_compose(
            file, name, on_log=lambda line: print(output.printable(line), file=sys.stderr), **options
        )
    else:
        is_whole = any(STARTED in each.labels for each in made.last_info.sandboxes.values())
        if made.labels.get(DIGEST) != digest(project) or not is_whole:
            state = "runs another file or version" if is_whole else "has not finished starting from this file"
            advice = "run `torpor compose down` first, which keeps named volumes, or choose a name with -p"
            raise ConflictError(f"the group {name} {state}; {advice}", code="name_taken")
        made.resume()
        for sandbox in made.sandboxes().values():
            if sandbox.last_info.state in ("stopped", "failed"):
                sandbox.start()
    output.print_json(made) if as_json else _show(made)


def _services(found: torpor.Group) -> list[dict[str, Any]]:
    from torpor.sdk.compose_volumes import PROCESS

    rows = []
    for alias, sandbox in found.sandboxes().items():
        state: str = sandbox.last_info.state
        for each in sandbox.processes() if state == "running" else ():
            if each.name == PROCESS:
                info = each.last_info
                state = f"exited ({info.exit_code})" if info.state == "exited" else info.state
        ports = [f"{each.url} -> {each.port}" for each in sandbox.listeners()]
        rows.append({"service": alias, "sandbox": sandbox.id, "state": state, "ports": ports})
    return rows


def _show(found: torpor.Group) -> None:
    rows = [(e["service"], e["sandbox"], e["state"], ", ".join(e["ports"])) for e in _services(found)]
    output.table(("SERVICE", "SANDBOX", "STATE", "PORTS"), rows)


@compose.command()
def ps(file: File = _HERE, name: Name = None, as_json: Json = False) -> None:
    """List the services and their published ports. This wakes none."""
    found = torpor.Group.get(_name(file, name))
    output.print_json(_services(found)) if as_json else _show(found)


@compose.command()
def logs(
    services: Annotated[
        list[str] | None, typer.Argument(metavar="[SERVICE]...", help="Default: all.")
    ] = None,
    file: File = _HERE,
    name: Name = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the services exit.")] = False,
    as_json: Json = False,
) -> None:
    """Print the services' output, with the name of its service before each line."""
    import asyncio

    from torpor.sdk.compose_volumes import PROCESS

    def show(alias: str, lines: Iterable[bytes]) -> None:
        for line in (each.decode(errors="replace").removesuffix("\r").expandtabs() for each in lines):
            output.report({"service": alias, "line": line}, as_json, f"{alias} | {line}")
        sys.stdout.flush()

    async def copy(alias: str, sandbox: torpor.AsyncSandbox) -> None:
        if not any(each.name == PROCESS for each in await sandbox.processes()):
            return
        rest = b""
        async for chunk in (await sandbox.process(PROCESS)).output(follow=follow):
            *lines, rest = (rest + chunk.data).split(b"\n")
            if len(rest) > 1 << 16:
                lines, rest = [*lines, rest], b""
            show(alias, lines)
        show(alias, [rest] if rest else [])

    async def copy_all() -> None:
        found = await torpor.AsyncGroup.get(_name(file, name))
        chosen = {each: await found[each] for each in services} if services else await found.sandboxes()
        await asyncio.gather(*(copy(*pair) for pair in chosen.items()))

    asyncio.run(copy_all())


@compose.command()
def down(
    file: File = _HERE,
    name: Name = None,
    volumes: Annotated[bool, typer.Option("--volumes", "-v", help="Delete the named volumes too.")] = False,
    as_json: Json = False,
) -> None:
    """Terminate the group. Its named volumes are kept for the next `up`."""
    import asyncio

    from torpor.sdk import compose_volumes
    from torpor.sdk.compose import DIGEST

    async def take_down(project: str) -> None:
        try:
            found = await torpor.AsyncGroup.get(project)
        except NotFoundError:
            found = None
        if found and DIGEST not in found.labels:
            message = f"the group {project} is not from a Compose file; `torpor group rm` ends it"
            raise ConflictError(message, code="name_taken")
        if found:
            members = (await found.sandboxes()).values()
            for sandbox in sorted(members, key=lambda each: -each.last_info.created_at):  # dependents first
                await compose_volumes.stop(sandbox, keep_in=None if volumes else project)
            await found.terminate()
        if volumes:
            await compose_volumes.forget(torpor.AsyncGroup._connect(), project)

    asyncio.run(take_down(name := _name(file, name)))
    output.report({"name": name}, as_json, f"{name} is down")

"""create, ls, show, update and rm."""

from __future__ import annotations

import posixpath
import re
import time
from typing import Annotated, Any, cast

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Env, Json, Key, Labels, SandboxRef, Ttl, app, megabytes, pairs
from torpor.errors import InvalidError, TorporError
from torpor.units import format_duration

Image = Annotated[str | None, typer.Option(help="Default: base.")]
Runtime = Annotated[str | None, typer.Option(help="Default: gvisor.")]
Cpus = Annotated[float | None, typer.Option(help="From 0.25. Default: 1.")]
Memory = Annotated[
    str | None,
    typer.Option("--memory", "--memory-mb", metavar="SIZE", help="In MiB, or with a unit. Default: 1G."),
]
Disk = Annotated[
    str | None,
    typer.Option("--disk", "--disk-mb", metavar="SIZE", help="In MiB, or with a unit. Default: 10G."),
]
Egress = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Allow only these; `none` for nothing.")
]
Secrets = Annotated[list[str] | None, typer.Option("--secret", metavar="NAME", help="Can be repeated.")]
Volumes = Annotated[
    list[str] | None, typer.Option("--volume", "-v", metavar="PATH=NAME", help="Can be repeated.")
]
Mounts = Annotated[
    list[str] | None,
    typer.Option("--mount", metavar="PATH=FOLDER", help="This host's; FOLDER:rw to write. Can be repeated."),
]
IdleTimeout = Annotated[
    str | None, typer.Option(metavar="TIME", help="Sleep when idle this long, or `never`.")
]
FreezeWaiting = Annotated[
    bool | None, typer.Option(help="Freeze it while it waits for a reply. Default: the daemon's setting.")
]
Aliases = Annotated[
    list[str] | None, typer.Option("--alias", metavar="NAME", help="Its name in the group. Can be repeated.")
]
GroupPorts = Annotated[
    list[int] | None, typer.Option("--port", help="Let the group reach only these. Can be repeated.")
]
FromCheckpoint = Annotated[str | None, typer.Option(help="Begin from this checkpoint, not from an image.")]


def settings(**options: Any) -> dict[str, Any]:
    """The SDK's arguments for those options that were given."""
    found = {name: value for name, value in options.items() if value is not None}
    for name in ("memory", "disk"):
        if name in found:
            found[f"{name}_mb"] = megabytes(found.pop(name))
    if "volumes" in found:  # Docker's NAME:PATH[:ro] is understood too
        found["volumes"] = [re.sub(r"^([^=:/]+):(/[^=:]*)(:ro)?$", r"\2=\1\3", v) for v in found["volumes"]]
    for name in ("env", "labels", "volumes", "mounts"):
        if name in found:
            found[name] = pairs(found[name], f"--{name.removesuffix('s')}")
    for name in ("idle_timeout", "ttl"):
        if found.get(name, "").lower() in ("never", "none"):
            found[name] = None
    if found.get("egress") == ["none"]:
        found["egress"] = []
    return found


@app.command()
def create(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    named: Annotated[str | None, typer.Option("--name", help="The same as NAME.")] = None,
    image: Image = None,
    checkpoint: FromCheckpoint = None,
    runtime: Runtime = None,
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    env: Env = None,
    labels: Labels = None,
    egress: Egress = None,
    secrets: Secrets = None,
    volumes: Volumes = None,
    mounts: Mounts = None,
    idle_timeout: IdleTimeout = None,
    freeze_waiting: FreezeWaiting = None,
    ttl: Ttl = None,
    recover: Annotated[bool, typer.Option("--recover", help="Recover by itself after a crash.")] = False,
    if_exists: Annotated[str, typer.Option(help="`get` returns the sandbox that has the name.")] = "error",
    group: Annotated[str | None, typer.Option(help="Make it a member of this group.")] = None,
    aliases: Aliases = None,
    ports: GroupPorts = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Create a sandbox and print its id."""
    options = settings(
        image=image, checkpoint=checkpoint, runtime=runtime, cpus=cpus, memory=memory, disk=disk
    )
    options |= settings(env=env, labels=labels, egress=egress, secrets=secrets, volumes=volumes)
    options |= settings(
        idle_timeout=idle_timeout, ttl=ttl, recover=recover or None, freeze_waiting=freeze_waiting
    )
    options |= settings(mounts=mounts, group=group, ports=ports or None)
    options |= {"alias": aliases[0], "aliases": aliases[1:]} if aliases else {}
    sandbox = torpor.Sandbox.create(
        name=named or name, if_exists=cast(Any, if_exists), idempotency_key=key, **options
    )
    output.report(sandbox, as_json, sandbox.id)


@app.command()
def ls(
    state: Annotated[
        list[str] | None, typer.Option(help="Only those in this state. Can be repeated.")
    ] = None,
    labels: Labels = None,
    as_json: Json = False,
) -> None:
    """List sandboxes."""
    found = [each.last_info for each in torpor.Sandbox.list(cast(Any, state), pairs(labels, "--label"))]
    if as_json:
        return output.print_json(found)
    rows = [
        (
            each.id,
            each.name,
            each.state,
            each.tier,
            each.image,
            format_duration(max(0, time.time() - each.created_at)),
        )
        for each in found
    ]
    output.table(("ID", "NAME", "STATE", "TIER", "IMAGE", "AGE"), rows)


@app.command()
def show(sandbox: SandboxRef, as_json: Json = False) -> None:
    """Show a sandbox's state and settings, without waking it."""
    info = torpor.Sandbox.get(sandbox).last_info
    if as_json:
        return output.print_json(info)
    output.fields(vars(info))


@app.command()
def update(
    sandbox: SandboxRef,
    name: str | None = None,
    labels: Labels = None,
    memory: Memory = None,
    idle_timeout: IdleTimeout = None,
    freeze_waiting: FreezeWaiting = None,
    ttl: Ttl = None,
    cpus: Annotated[float | None, typer.Option(help="From 0.25.")] = None,
    disk: Annotated[
        str | None, typer.Option("--disk", "--disk-mb", metavar="SIZE", help="In MiB, or with a unit.")
    ] = None,
    env: Env = None,
    secrets: Secrets = None,
    volumes: Volumes = None,
    mounts: Mounts = None,
    remove_env: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    remove_secret: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    unmount: Annotated[list[str] | None, typer.Option(metavar="PATH", help="A volume or a mount.")] = None,
    recover: Annotated[bool | None, typer.Option(help="Recover by itself after a crash.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Change a sandbox's settings. Variables, secrets, volumes and mounts are added to those that it has."""
    changes = settings(name=name, labels=labels, memory=memory, idle_timeout=idle_timeout, ttl=ttl)
    changes |= settings(cpus=cpus, disk=disk, recover=recover, freeze_waiting=freeze_waiting)
    added = settings(env=env, volumes=volumes, mounts=mounts)
    if not (changes or added or secrets or remove_env or remove_secret or unmount):
        raise InvalidError("give something to change; `torpor update --help` lists the options")
    had = (found := torpor.Sandbox.get(sandbox)).last_info
    if env or remove_env:
        changes["env"] = _edited(had.env, added.get("env", {}), remove_env)
    if secrets or remove_secret:
        changes["secrets"] = [
            *_edited(dict.fromkeys(had.secrets), dict.fromkeys(secrets or ()), remove_secret)
        ]
    unmount = [posixpath.normpath(path) for path in unmount or ()]
    for kind in ("volumes", "mounts"):
        if kind in added or unmount:
            changes[kind] = _edited(getattr(had, kind), added.get(kind, {}), unmount)
    info = found.update(idempotency_key=key, **changes)
    later = f"; at its next start it gets the new {', '.join(info.pending)}" if info.pending else ""
    output.report(info, as_json, f"{info.id} is updated{later}")


def _edited(had: dict[str, Any], added: dict[str, Any], removed: list[str] | None) -> dict[str, Any]:
    return {name: value for name, value in had.items() if name not in (removed or ())} | added


@app.command()
def rm(sandboxes: Annotated[list[str], typer.Argument(metavar="SANDBOX...")], as_json: Json = False) -> None:
    """Terminate sandboxes. Their named checkpoints and their events stay."""
    ended, errors = [], []
    for reference in sandboxes:
        try:
            ended.append(torpor.Sandbox.get(reference).terminate())
        except TorporError as error:
            errors.append(error)
    if as_json and not errors:
        return output.print_json(ended)
    for info in () if as_json else ended:
        print(f"{info.id} is terminated")
    if errors:
        raise errors[0]

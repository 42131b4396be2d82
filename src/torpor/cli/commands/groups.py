"""torpor group."""

from __future__ import annotations

from typing import Annotated, Any, cast

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, Labels, Ttl, group, pairs

groups = group("group", "Sandboxes that reach one another by name, and are saved and forked together.")
GroupRef = Annotated[str, typer.Argument(metavar="GROUP", help="An id or a name.")]
CheckpointRef = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="An id or a name.")]
NewName = Annotated[str | None, typer.Argument(metavar="[NAME]")]
Named = Annotated[str | None, typer.Option("--name", help="The same as NAME.")]


def _report(info: torpor.GroupInfo, as_json: bool) -> None:
    output.report(info, as_json, f"{info.id} is {info.state}")


@groups.command()
def create(
    name: NewName = None, named: Named = None, labels: Labels = None, key: Key = None, as_json: Json = False
) -> None:
    """Create an empty group and print its id. Add to it with `torpor create --group GROUP --alias NAME`."""
    made = torpor.Group.create(named or name, labels=pairs(labels, "--label"), idempotency_key=key)
    output.report(made, as_json, made.id)


@groups.command("list", hidden=True)
@groups.command()
def ls(labels: Labels = None, as_json: Json = False) -> None:
    """List the groups."""
    found = [each.last_info for each in torpor.Group.list(pairs(labels, "--label"))]
    if as_json:
        return output.print_json(found)
    rows = [
        (g.id, g.name, g.state, " ".join(g.sandboxes) or None, output.local_time(g.created_at)) for g in found
    ]
    output.table(("ID", "NAME", "STATE", "MEMBERS", "CREATED"), rows)


@groups.command()
def show(reference: GroupRef, as_json: Json = False) -> None:
    """Show a group, its members and its checkpoints."""
    found = torpor.Group.get(reference)
    info, points = found.last_info, found.checkpoints()
    if as_json:
        return output.print_json(vars(info) | {"checkpoints": points})
    output.fields(vars(info) | {"sandboxes": None})
    print()
    members = [
        (alias, each.id, each.state, each.image, "all" if each.ports is None else each.ports)
        for alias, each in info.sandboxes.items()
    ]
    output.table(("ALIAS", "SANDBOX", "STATE", "IMAGE", "PORTS"), members)
    if points:
        print()
        rows = [(each.id, each.name, each.kind, output.local_time(each.created_at)) for each in points]
        output.table(("CHECKPOINT", "NAME", "KIND", "CREATED"), rows)


@groups.command()
def pause(
    reference: GroupRef,
    tier: Annotated[str, typer.Option(help="memory, disk or archive.")] = "memory",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Freeze and save all members, until the group is resumed."""
    _report(torpor.Group.get(reference).pause(cast(Any, tier), idempotency_key=key), as_json)


@groups.command()
def resume(reference: GroupRef, key: Key = None, as_json: Json = False) -> None:
    """Resume all members where they left off."""
    _report(torpor.Group.get(reference).resume(idempotency_key=key), as_json)


@groups.command()
def checkpoint(
    reference: GroupRef, name: NewName = None, named: Named = None, key: Key = None, as_json: Json = False
) -> None:
    """Save all members at one moment, and print the checkpoint's id."""
    made = torpor.Group.get(reference).checkpoint(named or name, idempotency_key=key)
    output.report(made, as_json, made.id)


@groups.command("rm-checkpoint")
def remove_checkpoint(
    reference: GroupRef, point: CheckpointRef, key: Key = None, as_json: Json = False
) -> None:
    """Delete a checkpoint of a group."""
    gone = torpor.Group.get(reference).delete_checkpoint(point, idempotency_key=key)
    output.report(gone, as_json, f"{gone.id} is deleted")


@groups.command()
def rollback(reference: GroupRef, point: CheckpointRef, key: Key = None, as_json: Json = False) -> None:
    """Return all members to a checkpoint of the group. The present moment is first saved as another."""
    _report(torpor.Group.get(reference).rollback(point, idempotency_key=key), as_json)


@groups.command()
def fork(
    reference: GroupRef,
    count: Annotated[int, typer.Option("--count", "-n")] = 1,
    labels: Labels = None,
    ttl: Ttl = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make running copies of a whole group and print their ids."""
    forks = torpor.Group.get(reference).fork(count, pairs(labels, "--label"), ttl, idempotency_key=key)
    if as_json:
        return output.print_json(forks)
    print("\n".join(each.id for each in forks))


@groups.command("delete", hidden=True)
@groups.command()
def rm(reference: GroupRef, key: Key = None, as_json: Json = False) -> None:
    """Terminate a group and all of its members."""
    _report(torpor.Group.get(reference).terminate(idempotency_key=key), as_json)

"""pause, sleep, resume, stop, start, fork and promote."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer

import torpor
from torpor.cli import output, transfer_progress
from torpor.cli.app import Json, Key, Labels, SandboxRef, Ttl, app, pairs

Tier = Annotated[str, typer.Option(help="memory, disk or archive.")]
Wait = Annotated[bool, typer.Option(help="With --no-wait, return once it is frozen.")]


def _move(
    reference: str, move: Callable[[torpor.Sandbox], torpor.SandboxInfo], as_json: bool
) -> torpor.SandboxInfo:
    found = torpor.Sandbox.get(reference)
    with transfer_progress.watching(found.id):
        info = move(found)
    tier = f" ({info.tier})" if info.state in ("paused", "sleeping") else ""
    output.report(info, as_json, f"{info.id} is {info.state}{tier}")
    return info


@app.command()
def pause(
    sandbox: SandboxRef, tier: Tier = "memory", wait: Wait = True, key: Key = None, as_json: Json = False
) -> None:
    """Freeze and save a sandbox until it is resumed."""
    _move(sandbox, lambda it: it.pause(cast(Any, tier), wait, idempotency_key=key), as_json)


@app.command()
def sleep(
    sandbox: SandboxRef,
    tier: Tier = "memory",
    wake_after: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wake by itself after this long.")
    ] = None,
    wait: Wait = True,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Freeze and save a sandbox until something needs it."""
    _move(sandbox, lambda it: it.sleep(cast(Any, tier), wake_after, wait=wait, idempotency_key=key), as_json)


@app.command()
def resume(sandbox: SandboxRef, key: Key = None, as_json: Json = False) -> None:
    """Resume a paused or sleeping sandbox where it left off."""
    _move(sandbox, lambda it: it.resume(idempotency_key=key), as_json)


@app.command()
def stop(sandbox: SandboxRef, key: Key = None, as_json: Json = False) -> None:
    """End a sandbox's processes and keep its files."""
    _move(sandbox, lambda it: it.stop(idempotency_key=key), as_json)


@app.command()
def start(sandbox: SandboxRef, key: Key = None, as_json: Json = False) -> None:
    """Boot a stopped or failed sandbox afresh. It gets the newest files that were saved."""
    if warning := _move(sandbox, lambda it: it.start(idempotency_key=key), as_json).warning:
        print(f"warning: {output.printable(warning)}", file=sys.stderr)


@app.command()
def fork(
    sandbox: SandboxRef,
    count: Annotated[int, typer.Option("--count", "-n")] = 1,
    labels: Labels = None,
    ttl: Ttl = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Make running copies of a sandbox and print their ids."""
    forks = torpor.Sandbox.get(sandbox).fork(count, pairs(labels, "--label"), ttl, idempotency_key=key)
    if as_json:
        return output.print_json(forks)
    print("\n".join(each.id for each in forks))


@app.command()
def promote(sandbox: SandboxRef, key: Key = None, as_json: Json = False) -> None:
    """Replace the state of a fork's source with the fork's. The fork ends."""
    winner = torpor.Sandbox.get(sandbox)
    source = winner.promote(idempotency_key=key)
    output.report(source, as_json, f"{source.id} goes on as {winner.id} was")

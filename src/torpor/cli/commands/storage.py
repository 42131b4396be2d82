"""export, import, verify, gc and archive."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import torpor
from torpor.cli import output, transfer_progress
from torpor.cli.app import Json, Key, app, request
from torpor.errors import InvalidError
from torpor.units import format_size


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="SANDBOX", help="A sandbox or a checkpoint.")],
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="By default SANDBOX.torpor; - is standard output.")
    ] = None,
    to: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The same as FILE.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a sandbox to one file, with its image and runtime."""
    from torpor.sdk import exports
    from torpor.sdk.client import connect
    from torpor.sdk.transport import finish

    default = f"{os.path.basename(source)}.torpor"
    path = to or file or default
    if path == "-" and (as_json or sys.stdout.isatty()):
        raise InvalidError("an export is binary, and cannot share standard output; name a file or use a pipe")
    path = os.path.join(path, default) if path != "-" and os.path.isdir(path) else path
    with transfer_progress.bar("exporting") as show:
        target = sys.stdout.buffer if path == "-" else path
        size = finish(exports.export(connect(blocking=True), source, target, show))
    if path != "-":
        output.report({"path": path, "size_bytes": size}, as_json, f"{path} ({format_size(size)})")


@app.command("import")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="- is standard input.")],
    name: Annotated[
        str | None, typer.Option(help="By default the name that it had, if that is free.")
    ] = None,
    trust_runtime: Annotated[
        bool, typer.Option("--trust-runtime", help="Run the file's own runtime, outside any sandbox.")
    ] = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Resume an exported sandbox here, and print its new id."""
    with transfer_progress.bar("importing", os.path.getsize(file) if os.path.isfile(file) else None) as show:
        source = sys.stdin.buffer if file == "-" else file
        made = torpor.Sandbox.import_(
            source, name, trust_runtime=trust_runtime, progress=show, idempotency_key=key
        )
    output.report(made, as_json, made.id)


@app.command()
def verify(as_json: Json = False) -> None:
    """Check all stored data, and list what is damaged. Exits with 1 if anything is."""
    with transfer_progress.watching():
        found = request("POST", "/verify")
    for each in [] if as_json else found["damage"]:
        print(output.printable(f"{each['object']}: {each['problem']}"))
        for kind in ("checkpoints", "sandboxes"):
            print(f"  {kind} affected: {', '.join(each[kind]) or 'none'}")
    verdict = "all is whole" if found["ok"] else f"{len(found['damage'])} damaged"
    output.report(
        found, as_json, f"read {found['objects']} objects, {format_size(found['bytes'])}: {verdict}"
    )
    raise typer.Exit(0 if found["ok"] else 1)


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only say what would be freed.")] = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Free the stored data that nothing needs any more."""
    done = request("POST", "/gc", {"dry_run": dry_run}, key=key)
    counts = ", ".join(f"{done[f'removed_{kind}']} {kind}" for kind in ("checkpoints", "packs", "artifacts"))
    freed = f"{'would free' if dry_run else 'freed'} {format_size(done['freed_bytes'])} ({counts})"
    output.report(done, as_json, f"{freed}; the archive keeps {format_size(done['kept_bytes'])}")
    for problem in done["problems"]:
        print(f"warning: {output.printable(problem)}", file=sys.stderr)
    raise typer.Exit(1 if done["problems"] else 0)


@app.command()
def archive(as_json: Json = False) -> None:
    """Show where the archive is, and the transfers under way."""
    found = request("GET", "/archive")
    if as_json:
        return output.print_json(found)
    output.fields({name: found[name] for name in ("url", "encrypted", "problem")})
    rows = [
        (
            t["job"],
            t["sandbox_id"],
            t["checkpoint_id"],
            format_size(t["done_bytes"]),
            format_size(t["total_bytes"]),
        )
        for t in found["transfers"]
    ]
    if rows:
        output.table(("JOB", "SANDBOX", "CHECKPOINT", "DONE", "OF"), rows)

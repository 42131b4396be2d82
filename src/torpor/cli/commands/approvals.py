"""approvals, approve and deny."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, app

if TYPE_CHECKING:
    from torpor import Approval

Id = Annotated[str, typer.Argument(metavar="APPROVAL", help="An id, as `torpor approvals` lists them.")]
Comment = Annotated[str | None, typer.Option("--comment", "-m", help="The agent reads it.")]


@app.command()
def approvals(
    approval: Annotated[str | None, typer.Argument(help="Show this one in full, with its files.")] = None,
    status: Annotated[
        str, typer.Option(help="approved, denied, expired, stale, cancelled or all.")
    ] = "pending",
    every: Annotated[bool, typer.Option("--all", "-a", help="Those with any status.")] = False,
    sandbox: Annotated[str | None, typer.Option(help="Only this sandbox's.")] = None,
    as_json: Json = False,
) -> None:
    """List the approvals that wait for a person, or show one."""
    if approval is not None:
        one = torpor.Approval.get(approval.strip())
        return output.print_json(one) if as_json else _show(one)
    found = torpor.Approval.list(
        None if every or status.lower() == "all" else cast(Any, status.lower()), sandbox
    )
    if as_json:
        return output.print_json(found)
    if not found:
        return print(
            "No approvals." if every or status != "pending" else "Nothing is waiting for a decision."
        )
    output.table(
        ("ID", "SANDBOX", "STATUS", "ASKED", "QUESTION"),
        ((a.id, a.sandbox_id, a.status, output.local_time(a.created_at), _summary(a)) for a in found),
    )


def _summary(approval: Approval) -> str:
    text = approval.question if len(approval.question) <= 100 else f"{approval.question[:99]}…"
    text += f"  $ {shlex.join(approval.command)}" if approval.command else ""
    return text + (f"  [{approval.note}]" if approval.note else "")


def _show(approval: Approval) -> None:
    hidden = ("guards", "settled", "command", "action_text")
    shown = {name: each for name, each in vars(approval).items() if name[0] != "_" and name not in hidden}
    shown |= {"action": approval.action_text, "command": approval.command and shlex.join(approval.command)}
    output.fields({name: each for name, each in shown.items() if each is not False})
    for guard in approval.guards:
        part = ", only its start" if guard.truncated else ""
        print(f"\n--- {output.printable(guard.path)} ({guard.size} bytes{part})")
        text = approval.read(guard.path).decode(errors="backslashreplace")
        for line in text.removesuffix("\n").split("\n"):
            print(output.printable(line.removesuffix("\r").expandtabs()))


def _report(approval: Approval, comment: str | None, as_json: bool) -> None:
    if comment and comment != approval.comment:
        late = f"{approval.decided_by} had already decided, so your comment was not passed on"
        print(f"warning: {output.printable(late)}", file=sys.stderr)
    reason = f": {approval.reason}" if approval.reason else ""
    output.report(approval, as_json, f"{approval.id} {approval.status}{reason}")


@app.command()
def approve(
    approval: Id,
    comment: Comment = None,
    always: Annotated[bool, typer.Option("--always", help="For a connection: add an egress rule.")] = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Approve a request, and wake its sandbox."""
    found = torpor.Approval.get(approval.strip())
    _report(found.approve(comment, always=always, idempotency_key=key), comment, as_json)


@app.command()
def deny(approval: Id, comment: Comment = None, key: Key = None, as_json: Json = False) -> None:
    """Deny a request, and wake its sandbox."""
    _report(torpor.Approval.get(approval.strip()).deny(comment, idempotency_key=key), comment, as_json)

"""events and usage."""

from __future__ import annotations

import datetime
import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Labels, app, pairs
from torpor.errors import InvalidError
from torpor.units import format_duration, format_size, parse_duration

OneOrAll = Annotated[
    str | None, typer.Argument(metavar="[SANDBOX]", help="An id or a name. With none, the whole project.")
]
When = Annotated[
    str | None, typer.Option(metavar="WHEN", help="A date, a date and time, or how long ago, such as 7d.")
]

_YEAR_2001 = 1e9


def _moment(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return datetime.datetime.fromisoformat(text.strip().upper() if "-" in text else "").timestamp()
    except (ValueError, OverflowError):
        pass
    try:
        seconds = parse_duration(text)
    except InvalidError:
        message = f"{text[:40]!r} is not a time; write 2026-03-01, 2026-03-01T09:30Z, or 7d for 7 days ago"
        raise InvalidError(message, code="invalid_period") from None
    return seconds if seconds >= _YEAR_2001 else time.time() - seconds


@app.command()
def events(
    sandbox: OneOrAll = None,
    after: Annotated[int, typer.Option(help="Only those after the event with this id.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, max=1000, help="Begin this many from the end.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Only this kind. Can be repeated.")] = None,
    since: When = None,
    until: When = None,
    as_json: Json = False,
) -> None:
    """Print the event log, a line for each event. With --json, these are JSON lines."""
    only: dict[str, Any] = {"kinds": kind, "limit": limit, "tail": tail}
    only |= {"since": _moment(since), "until": _moment(until)}
    for event in torpor.Sandbox.project_events(after, follow, sandbox=sandbox, **only):
        if as_json:
            print(json.dumps(vars(event)), flush=follow)
            continue
        whose = "" if sandbox else f"{event.sandbox_id or '-'}  "
        what = f"{event.kind}  {event.actor}  {json.dumps(event.data, ensure_ascii=False)}"
        print(output.printable(f"{event.id:>6}  {output.local_time(event.at)}  {whose}{what}"), flush=follow)


@app.command()
def usage(
    sandbox: OneOrAll = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP", help="sandbox, label:KEY, hour, day, week or month. Can be repeated."),
    ] = None,
    labels: Labels = None,
    since: When = None,
    until: When = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """Show time used, its cost, and what resting saved."""
    if as_csv and as_json:
        raise InvalidError("choose one of --csv and --json")
    report = torpor.Sandbox.project_usage(
        by or "sandbox", pairs(labels, "--label"), _moment(since), _moment(until), sandbox=sandbox
    )
    if as_json:
        return output.print_json(vars(report.total) | {"rows": report.rows, "prices": report.prices})
    if as_csv:
        sys.stdout.buffer.write(report.csv().encode())
        return None
    groups = report.groups()
    lines: Iterable[tuple[Sequence[object], torpor.Usage]] = [
        *((row.group(groups), row) for row in report.rows),
        *([(["total", *[""] * (len(groups) - 1)], report.total)] if len(report.rows) != 1 else []),
    ]
    output.table(
        [*(each.upper().removesuffix("_ID") for each in groups), *_HEADINGS],
        ([*group, *_cells(used)] for group, used in lines),
    )


_HEADINGS = ("ACTIVE", "RESTING", "CPU", "STORED", "COST", "SAVED")


def _cells(used: torpor.Usage) -> list[str]:
    times = map(format_duration, (used.active_seconds, used.resting_seconds, used.cpu_seconds))
    money = (f"${amount:,.{2 if amount >= 1 else 6}f}" for amount in (used.cost, used.saved))
    return [*times, format_size(used.stored_bytes), *money]

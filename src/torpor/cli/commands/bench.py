"""bench."""

from __future__ import annotations

import os
import platform
import sys
from typing import Annotated

import typer

from torpor import plugins
from torpor.cli import output
from torpor.cli.app import Json, app
from torpor.errors import InvalidError


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@app.command()
def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help="Default: all.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Samples for each measure.")] = 7,
    quick: Annotated[bool, typer.Option("--quick", help="One round, and small sizes only.")] = False,
    as_json: Json = False,
) -> None:
    """Time each operation beside its baseline."""
    from torpor.sdk.local import require_linux

    require_linux()
    from torpor.bench.measure import open_bench

    known = {module.__name__.rpartition(".")[2]: module for module in plugins.modules("torpor.bench.suites")}
    if unknown := set(suites or ()) - known.keys():
        raise InvalidError(f"there is no suite {min(unknown)!r}; choose from {', '.join(known)}")
    rows = []
    with open_bench(1 if quick else rounds, quick) as run:
        for name in suites or known:
            for row in known[name].run(run):
                said = f"{_figure(row.median)} {row.unit}" if row.samples else f"not measured: {row.target}"
                print(f"{name}: {row.name}: {said}", file=sys.stderr)
                keys = ("median", "p95", "ratio", "met")
                figures = {key: getattr(row, key) if row.samples else None for key in keys}
                rows.append(vars(row) | {"suite": name} | figures)
            run.clear()
    if as_json:
        return output.print_json({"cores": os.cpu_count(), "kernel": platform.release(), "rows": rows})
    verdicts = {None: "", True: "met", False: "MISSED"}
    lines = [
        (
            row["name"],
            row["unit"],
            *(_figure(row[key]) for key in ("median", "p95", "baseline", "ratio")),
            row["target"],
            verdicts[row["met"]] if row["samples"] else "NOT MEASURED",
        )
        for row in rows
    ]
    output.table(("MEASURE", "UNIT", "MEDIAN", "P95", "BASELINE", "RATIO", "TARGET", ""), lines)

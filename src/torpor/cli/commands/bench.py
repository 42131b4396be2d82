"""bench."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torpor import config, plugins
from torpor.cli import output
from torpor.cli.app import Json, app
from torpor.errors import InvalidError

if TYPE_CHECKING:
    from torpor.bench.results import Results


@app.command()
def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help="Default: all.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Samples for each measure.")] = 7,
    quick: Annotated[bool, typer.Option("--quick", help="One round, and small sizes only.")] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The JSON. Default: bench.json in TORPOR_HOME.")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The SVG. Default: bench.svg in TORPOR_HOME.")
    ] = None,
    load: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Begin with a saved run, or a folder of them, and run only named suites. Can be repeated.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time each operation beside its baseline. Writes JSON and a chart."""
    from torpor.sdk.local import require_linux

    require_linux()
    from torpor.bench import results
    from torpor.bench.chart import draw
    from torpor.bench.measure import open_bench

    known = {module.__name__.rpartition(".")[2]: module for module in plugins.modules("torpor.bench.suites")}
    if unknown := set(suites or ()) - known.keys():
        raise InvalidError(f"there is no suite {min(unknown)!r}; choose from {', '.join(known)}")
    found, home = results.load(load or ()), config.ensure_home(config.home())
    json_file, svg_file = save or home / "bench.json", chart or home / "bench.svg"
    for path in (json_file, svg_file):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidError(f"cannot write {path}; name a file in a folder that exists")

    def write() -> None:
        json_file.write_text(found.model_dump_json(indent=1) + "\n", encoding="utf-8")
        svg_file.write_text(draw(found), encoding="utf-8")

    if names := suites or ([] if load else list(known)):
        for number in (signal.SIGTERM, signal.SIGHUP):  # or its daemon and its guests would stay behind
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        with open_bench(1 if quick else rounds, quick) as run:
            for name in names:
                for row in known[name].run(run):
                    found.add([result := results.Result.of(name, row)])
                    shown = f"{results.figure(result.median)} {row.unit}"
                    shown = shown if row.samples else f"not measured: {row.target}"
                    print(f"{name}: {row.name}: {shown}", file=sys.stderr)
                    write()  # so that a run that is cut short keeps what it has
                run.clear()
    write()
    print(f"wrote {json_file} and {svg_file}", file=sys.stderr)
    if as_json:
        return output.print_json(found.model_dump())
    _table(found)


def _table(found: Results) -> None:
    from torpor.bench.results import figure

    verdicts = {None: "", True: "met", False: "MISSED"}
    lines = [
        (
            row.name,
            row.unit,
            *map(figure, (row.median, row.p95, row.baseline, row.ratio)),
            row.target,
            verdicts[row.met] if row.samples else "NOT MEASURED",
        )
        for row in found.rows
    ]
    output.table(("MEASURE", "UNIT", "MEDIAN", "P95", "BASELINE", "RATIO", "TARGET", ""), lines)

"""Progress of slow work, on standard error."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from torpor.cli.output import printable

_LOG_SECONDS = 2


@contextlib.contextmanager
def showing(title: str) -> Iterator[Callable[[str], None]]:
    """Show progress as one live line on a terminal, and elsewhere as a plain line every few seconds."""
    if not sys.stderr.isatty():
        yield _logger(title)
        return
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = SpinnerColumn("line"), TimeElapsedColumn(), text
    with Progress(*columns, console=Console(stderr=True), transient=True, expand=True) as display:
        task = display.add_task(title, total=None)
        yield lambda step: display.update(task, description=printable(f"{title}: {step}"))


def _logger(title: str) -> Callable[[str], None]:
    last = time.monotonic()

    def log(step: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_SECONDS:
            last = time.monotonic()
            print(printable(f"{'...':8}{title}: {step}"), file=sys.stderr, flush=True)

    return log

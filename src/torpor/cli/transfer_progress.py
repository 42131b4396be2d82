"""Progress bars for transfers, on a terminal only."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from torpor.errors import TorporError

_POLL_SECONDS = 0.5
_DOING = {"save": "archiving", "fetch": "fetching", "verify": "verifying"}


@contextlib.contextmanager
def bar(doing: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function that takes the bytes done, and perhaps a new total and description."""
    if not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = "{task.description}", BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
        task = shown.add_task(doing, total=total, visible=False)
        yield lambda done, **more: shown.update(task, completed=done, visible=True, **more)


@contextlib.contextmanager
def watching(sandbox_id: str | None = None) -> Iterator[None]:
    """While a call runs, show what the daemon moves to or from the archive for it."""
    if not sys.stderr.isatty():
        yield
        return
    from torpor.cli.app import request

    finished = threading.Event()

    def watch() -> None:
        if finished.wait(_POLL_SECONDS):
            return
        with bar("") as show, contextlib.suppress(TorporError):
            while not finished.is_set():
                for each in request("GET", "/archive")["transfers"]:
                    if each["sandbox_id"] == sandbox_id and each["total_bytes"]:
                        doing = _DOING.get(each["job"], each["job"])
                        show(each["done_bytes"], total=each["total_bytes"], description=doing)
                finished.wait(_POLL_SECONDS)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join(_POLL_SECONDS)

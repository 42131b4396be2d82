"""Printing for people and for programs. Text from users and guests never acts on the terminal."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torpor.printable import printable as printable


def _public(value: Any) -> dict[str, Any]:
    shown = getattr(value, "last_info", value)
    return {name: each for name, each in vars(shown).items() if not name.startswith("_")}


def print_json(value: Any) -> None:
    """One line. SDK objects appear as their public fields."""
    print(json.dumps(value, default=_public), flush=True)


def report(value: Any, as_json: bool, line: str) -> None:
    if as_json:
        print_json(value)
    else:
        print(printable(line))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns that are never cut short, so that an id can always be copied."""
    from rich.cells import cell_len

    lines = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(headings))]
    for line in lines:
        print(
            "  ".join(
                cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
            ).rstrip()
        )


def fields(values: Mapping[str, Any]) -> None:
    """Print a line for each field that has a value."""
    width = max(map(len, values))
    for name, value in values.items():
        if value not in (None, {}, []) or (name == "egress" and value is not None):
            shown = (
                local_time(value)
                if name.endswith("_at")
                else json.dumps(value)
                if isinstance(value, dict | list | bool)
                else value
            )
            print(f"{name:{width}}  {printable(shown)}")


def local_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")

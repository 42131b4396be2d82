"""The values that the calls on usage return."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Sequence

from torpor.sdk.values import Value

# Text that a spreadsheet leaves alone: it begins with a letter, and is no truth value and no date.
_PLAIN = re.compile(
    r"(?!(true|false)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s./-]*\d)[^\W\d]", re.I
)


@dataclasses.dataclass(frozen=True)
class Usage(Value):
    """Metered time, storage and cost."""

    active_seconds: float
    """Time running, less `frozen_seconds`."""
    resting_seconds: float
    """Time sleeping or paused."""
    frozen_seconds: float
    """Time running but frozen, to be saved or to wait for a reply."""
    cpu_seconds: float
    """Processor time used."""
    stored_bytes: int
    """Bytes stored at the end of the time asked about."""
    stored_gb_hours: float
    """Storage multiplied by the time for which it was held."""
    cpu_cost: float
    """The part of the cost that is for CPUs."""
    memory_cost: float
    """The part of the cost that is for memory."""
    storage_cost: float
    """The part of the cost that is for storage."""
    cost: float
    """The whole cost, at the server's prices."""
    saved: float
    """What the resting time would have cost awake."""


@dataclasses.dataclass(frozen=True)
class Interval(Usage):
    """A stretch of time that a sandbox spent in one state, with its usage."""

    state: str
    """The state that it was in."""
    started_at: float
    """When the interval began, as Unix time."""
    ended_at: float
    """When it ended, as Unix time."""


@dataclasses.dataclass(frozen=True)
class UsageRow(Usage):
    """The usage of one group in a report."""

    sandbox_id: str | None
    """The sandbox's id, if the report is by sandbox."""
    name: str | None
    """The sandbox's name, if the report is by sandbox."""
    labels: dict[str, str | None]
    """The value of each label that the report is grouped by."""
    period: str | None
    """When its hour, day, week or month begins, in UTC."""

    def group(self, columns: Sequence[str]) -> list[str | None]:
        """Return this row's value for each of the report's `groups()`."""
        return [self.labels[each[6:]] if each.startswith("label:") else vars(self)[each] for each in columns]


@dataclasses.dataclass(frozen=True)
class UsageReport:
    """A project's usage, in groups."""

    by: list[str]
    """What it is grouped by."""
    rows: list[UsageRow]
    """One row for each group."""
    total: Usage
    """The sum of all rows."""
    prices: dict[str, float]
    """The prices from which the costs were worked out."""

    def groups(self) -> list[str]:
        """List the columns that tell the rows apart."""
        columns = []
        for each in self.by:
            if each[:6].lower() in ("label:", "label="):
                columns.append(f"label:{each[6:]}")
            else:
                columns += ["sandbox_id", "name"] if each.strip().lower() == "sandbox" else ["period"]
        return list(dict.fromkeys(columns))

    def csv(self) -> str:
        """Return the report as CSV.

        Text that a spreadsheet would take for a formula, a number or a date gets an apostrophe first.
        """
        groups, figures = self.groups(), list(vars(self.total))
        writer = csv.writer(file := io.StringIO())
        writer.writerow([*groups, *figures])
        for row in self.rows:
            texts = (
                f"'{text}" if text and column != "period" and not _PLAIN.match(text) else text
                for column, text in zip(groups, row.group(groups), strict=True)
            )
            numbers = (f"{getattr(row, name):.9f}".rstrip("0").rstrip(".") for name in figures)
            writer.writerow([*texts, *numbers])
        text = file.getvalue()
        return text if text.isascii() else f"\N{BYTE ORDER MARK}{text}"  # or Excel would not read it as UTF-8

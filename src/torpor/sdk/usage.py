"""What the meter answers."""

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
    active_seconds: float
    resting_seconds: float
    frozen_seconds: float  # running, but frozen to be saved or to wait for a reply
    cpu_seconds: float
    stored_bytes: int  # at the end of the time asked about
    stored_gb_hours: float
    cpu_cost: float
    memory_cost: float
    storage_cost: float
    cost: float
    saved: float  # what the resting time would have cost awake


@dataclasses.dataclass(frozen=True)
class Interval(Usage):
    state: str
    started_at: float
    ended_at: float


@dataclasses.dataclass(frozen=True)
class UsageRow(Usage):
    sandbox_id: str | None
    name: str | None
    labels: dict[str, str | None]
    period: str | None  # when it begins, in UTC

    def group(self, columns: Sequence[str]) -> list[str | None]:
        return [self.labels[each[6:]] if each.startswith("label:") else vars(self)[each] for each in columns]


@dataclasses.dataclass(frozen=True)
class UsageReport:
    by: list[str]
    rows: list[UsageRow]
    total: Usage
    prices: dict[str, float]

    def groups(self) -> list[str]:
        """The columns that tell the rows apart."""
        columns = []
        for each in self.by:
            if each[:6].lower() in ("label:", "label="):
                columns.append(f"label:{each[6:]}")
            else:
                columns += ["sandbox_id", "name"] if each.strip().lower() == "sandbox" else ["period"]
        return list(dict.fromkeys(columns))

    def csv(self) -> str:
        """Text that a spreadsheet would take for a formula, a number or a date gets an apostrophe first."""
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

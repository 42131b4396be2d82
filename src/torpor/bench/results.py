"""Results as JSON. Runs that were saved one by one can be put together."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from torpor.bench.measure import Row
from torpor.errors import InvalidError


class Result(BaseModel):
    """A `Row` with what follows from its samples. Without samples, it has no figures."""

    model_config = ConfigDict(allow_inf_nan=False)

    suite: str
    name: str
    samples: list[float]
    unit: str
    baseline: float | None
    target: str
    limit: float | None
    at_least: bool
    median: float | None = None
    p95: float | None = None
    ratio: float | None = None
    met: bool | None = None

    @classmethod
    def of(cls, suite: str, row: Row) -> Result:
        figures = {key: getattr(row, key) for key in ("median", "p95", "ratio", "met") if row.samples}
        return cls(suite=suite, **vars(row), **figures)


class Results(BaseModel):
    cores: int | None = Field(default_factory=os.cpu_count)
    kernel: str = Field(default_factory=platform.release)
    rows: list[Result]

    def add(self, rows: Iterable[Result]) -> None:
        """Add rows. A measure that is here already is replaced, and keeps its place."""
        self.rows = list({(row.suite, row.name): row for row in (*self.rows, *rows)}.values())


def load(paths: Iterable[Path]) -> Results:
    """Merge result files, or folders of them. The machine's description comes from the last."""
    found = Results(rows=[])
    for path in paths:
        if not (files := sorted(path.glob("*.json")) if path.is_dir() else [path]):
            raise InvalidError(f"{path} has no .json file")
        for file in files:
            try:
                saved = Results.model_validate_json(file.read_bytes().removeprefix(b"\xef\xbb\xbf"))
            except ValidationError as error:
                why = error.errors()[0]["msg"]
                raise InvalidError(f"{file} is not what `torpor bench` writes: {why}") from None
            found.cores, found.kernel = saved.cores, saved.kernel
            found.add(saved.rows)
    return found


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

"""One SVG of every measure that has a target. Units differ, so each bar shows how far it is from its own."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator
from html import escape

from torpor.bench.results import Result, Results, figure

_WIDTH, _MARGIN, _TOP, _ROW = 1000, 24, 96, 20
_VALUE_END, _CENTRE, _STEP, _TARGET_START = 450, 590, 40, 730  # a step is a factor of two
_STEPS = 3
# It has a background of its own, since a page's theme need not be the reader's system theme.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --line: #d8dee4; --met: #1b7c83; --missed: #c2500a }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1; --line: #2d343d; --met: #39c5cf;
        --missed: #f0883e }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
line { stroke: var(--line) }
.paper { fill: var(--paper); stroke: var(--line) }
.title { font-size: 18px; font-weight: 600 }
.suite { font-weight: 600; font-size: 13px }
.faint { fill: var(--faint); font-size: 11px }
.end { text-anchor: end }
.middle { text-anchor: middle }
.target { stroke: var(--faint) }
rect.met { fill: var(--met) }
.missed { fill: var(--missed) }
"""


def _steps(row: Result) -> float:
    """A bar's length: doublings on the wrong side of the limit, or if negative on the right side."""
    assert row.median is not None and row.limit is not None
    if row.median > 0 and row.limit > 0:
        distance = min(abs(math.log2(row.median) - math.log2(row.limit)), _STEPS)
    else:
        distance = 0 if row.median == row.limit else _STEPS
    return -distance if row.met else distance


def _text(x: float, y: float, words: str, style: str = "", most: int = 200) -> str:
    shown = textwrap.shorten("".join(filter(str.isprintable, words)), most, placeholder="…")
    return f'<text x="{x:g}" y="{y:g}" class="{style}">{escape(shown)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str = "") -> str:
    return f'<line x1="{x1:g}" y1="{y1:g}" x2="{x2:g}" y2="{y2:g}" class="{style}"/>'


def _bar(row: Result, y: float) -> Iterator[str]:
    verdict, length = "met" if row.met else "missed", max(abs(_steps(row)) * _STEP, 2)
    x = _CENTRE - length if row.met else _CENTRE
    yield _text(_MARGIN + 12, y, row.name, most=56)
    yield _text(_VALUE_END, y, f"{figure(row.median)} {row.unit}", f"end {verdict}")
    yield f'<rect x="{x:.1f}" y="{y - 10:g}" width="{length:.1f}" height="12" rx="2" class="{verdict}"/>'
    yield _text(_TARGET_START, y, row.target, "faint", most=46)


def draw(results: Results) -> str:
    rows = [row for row in results.rows if None not in (row.met, row.median, row.limit)]
    suites = list(dict.fromkeys(row.suite for row in rows))
    rows.sort(key=lambda row: suites.index(row.suite))
    body, y = [], _TOP
    for suite, measures in itertools.groupby(rows, lambda row: row.suite):
        body += [_line(_MARGIN, y, _WIDTH - _MARGIN, y), _text(_MARGIN, y := y + _ROW, suite, "suite")]
        for row in measures:
            body += _bar(row, y := y + _ROW)
        y += _ROW // 2 + 2
    axis = []
    for step in range(-_STEPS, _STEPS + 1):
        x = _CENTRE + step * _STEP
        axis.append(_line(x, _TOP, x, y, "" if step else "target"))
        label = f"{2 ** abs(step)}x{'+' * (abs(step) == _STEPS)}" if step else "target"
        axis.append(_text(x, _TOP - 8, label, "faint middle"))
    title = f"Torpor meets {sum(bool(row.met) for row in rows)} of {len(rows)} targets"
    height = y + _MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8" class="paper"/>',
        _text(_MARGIN, 38, title, "title"),
        _text(_MARGIN, 58, f"torpor bench on {results.cores} cores, Linux {results.kernel}", "faint", 70),
        _text(_VALUE_END, _TOP - 8, "median", "faint end"),
        _text(_CENTRE - 10, _TOP - 26, "← better", "faint end"),
        _text(_CENTRE + 10, _TOP - 26, "missed →", "faint"),
        *axis,
        *body,
        "</svg>\n",
    ]
    return "\n".join(parts)

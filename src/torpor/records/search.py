"""Finding sandboxes and approvals by what a person types: parts of words, and `key=value` for a label."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import sqlalchemy as sa

from torpor.records import approvals, groups, sandboxes

_WORD = r'"[^"]*"|[^\s,="]+'
_TERM = re.compile(rf'({_WORD})(?:\s*(=)\s*("[^"]*"|[^\s,]*))?')
_box = sandboxes.table.c

Condition = sa.ColumnElement[bool]


def _conditions(
    text: str, project_id: str, sandbox_id: sa.Column[str], holds: Callable[[str], Condition]
) -> Iterator[Condition]:
    """A condition for each term. Spaces and commas separate terms, except within double quotes."""
    label = sandboxes.label_table.c
    for word, equals, value in _TERM.findall(text):
        if equals:
            match = label.project_id == project_id, label.key == _bare(word), label.value == _bare(value)
            yield sandbox_id.in_(sa.select(label.sandbox_id).where(*match))
        else:
            yield holds(_bare(word))


def _bare(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] == '"' else word


def _within(word: str, *columns: sa.ColumnElement[str]) -> Condition:
    return sa.or_(*(column.icontains(word, autoescape=True) for column in columns))


def of_sandboxes(text: str, project_id: str) -> list[Condition]:
    """A word may be part of a sandbox's name or id, or of its group's."""
    group = groups.table.c

    def holds(word: str) -> Condition:
        named = sa.select(group.id).where(group.project_id == project_id, _within(word, group.name, group.id))
        return _within(word, _box.name, _box.id) | _box.group_id.in_(named)

    return list(_conditions(text, project_id, _box.id, holds))


def of_approvals(text: str, project_id: str) -> list[Condition]:
    """A word may be part of what was asked or answered, of who decided, or of the sandbox's name or id."""
    asked = approvals.table.c
    command = sa.func.nullif(sa.cast(asked.command, sa.Text), "null", type_=sa.Text)
    columns = asked.id, asked.question, command, asked.action_text, asked.comment, asked.decided_by

    def holds(word: str) -> Condition:
        named = sa.select(_box.id).where(_box.project_id == project_id, _within(word, _box.name, _box.id))
        return _within(word, *columns) | asked.sandbox_id.in_(named)

    return list(_conditions(text, project_id, asked.sandbox_id, holds))

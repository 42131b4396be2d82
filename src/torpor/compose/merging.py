"""Merges a later Compose file into an earlier one, by the rules of the Compose specification."""

from __future__ import annotations

import dataclasses

from torpor.compose.fields import named
from torpor.compose.nodes import Node

# Fields of a service, with their keys joined by dots.
_REPLACED = ("command", "entrypoint", "healthcheck.test")
_PAIRS = ("environment", "labels", "build.args")
_NAMED = ("depends_on", "networks")
_ONE_OR_MANY = ("env_file", "tmpfs")


def merge(first: Node, second: Node, keys: tuple[str, ...] = ()) -> Node:
    """Merge mappings and join lists. Any other value of `second` wins. Each value keeps its place."""
    field = ".".join(keys[2:]) if keys[:1] == ("services",) else ""
    if not first or field in _REPLACED:
        return second
    if not second:
        return first
    if field in _PAIRS:
        return dataclasses.replace(second, value=_pairs(first) | _pairs(second))
    first, second = _in_long_form(first, field), _in_long_form(second, field)
    if isinstance(first.value, dict) and isinstance(second.value, dict):
        later = {key: merge(first[key], each, (*keys, key)) for key, each in second.value.items()}
        return dataclasses.replace(second, value=first.value | later)
    if isinstance(first.value, list) and isinstance(second.value, list):
        replaced = {_identity(each, field) for each in second.value}
        kept = [each for each in first.value if _identity(each, field) not in replaced]
        return dataclasses.replace(second, value=kept + second.value)
    return second


def _pairs(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, list):
        return node.mapping()
    split = ((each, *each.text().partition("=")) for each in node.value)
    return {name: Node(value if equals else None, at.line, at.path) for at, name, equals, value in split}


def _in_long_form(node: Node, field: str) -> Node:
    if field in _NAMED:
        return dataclasses.replace(node, value=named(node))
    if field in _ONE_OR_MANY:
        return dataclasses.replace(node, value=node.items())
    if field == "build" and isinstance(node.value, str):
        return dataclasses.replace(node, value={"context": node})
    return node


def _identity(entry: Node, field: str) -> object:
    """What two entries of a list share if the later is to replace the earlier."""
    if isinstance(entry.value, dict) and field in ("volumes", "secrets", "configs"):
        return (entry["target"] or entry["source"]).text()
    if isinstance(entry.value, str):
        return entry.value.split(":")[:2][-1] if field == "volumes" else entry.value
    return id(entry)

"""Compose's `${NAME}` forms, and the files that give variables their values."""

from __future__ import annotations

import io
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from torpor.compose.nodes import MAX_BYTES, Node, read_text
from torpor.errors import LimitError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PIECE = re.compile(rf"\$\$|\$(?P<bare>{_NAME})|\$\{{(?P<name>{_NAME})(?P<form>:?[-+?]|\}})|\$\{{|[^$}}]+|.")
_MAX_NESTING = 16


def expand(node: Node, variables: Mapping[str, str]) -> str:
    """Replace the variables in a text. One that is not set is empty."""
    pieces = _PIECE.finditer(node.text())

    def until_brace(depth: int, is_used: bool) -> str:
        done, size = list[str](), 0
        for piece in pieces:
            name, form, text = piece["bare"] or piece["name"], piece["form"], piece[0]
            if text == "}" and depth:
                return "".join(done)
            if text == "${" or depth > _MAX_NESTING:
                raise node.invalid("this `${` begins no variable; write `$$` for a dollar sign")
            if name and form in (None, "}"):
                text = variables.get(name, "")
            elif name:
                is_set = bool(variables.get(name)) if form[0] == ":" else name in variables
                takes_word = is_set == (form[-1] == "+")
                word = until_brace(depth + 1, is_used and takes_word)
                if is_used and takes_word and form[-1] == "?":
                    raise node.invalid(f"the variable {name} needs a value: {word[:200]}".removesuffix(": "))
                text = word if takes_word else variables.get(name, "")
            done.append("$" if piece[0] == "$$" else text)
            if (size := size + len(text)) > MAX_BYTES:
                message = f"{node.place}: with its variables, this is over {MAX_BYTES >> 10} KiB"
                raise LimitError(message, code="compose_too_large")
        if depth:
            raise node.invalid("a `${` is not closed")
        return "".join(done)

    return until_brace(0, True)


def read_env_file(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that a file sets. Its values may use `variables`, and those on earlier lines."""
    found: dict[str, str] = {}
    size = 0
    for binding in parse_stream(io.StringIO(read_text(path))):
        text, first = binding.original
        blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
        node = Node(binding.value, f"{path.name}, line {first + blank_lines}")
        if binding.error:
            raise node.invalid("write NAME=VALUE, and close any quotes")
        if binding.key and not node and binding.key in variables:
            found[binding.key] = variables[binding.key]
        elif binding.key and node:
            is_literal = text.partition("=")[2].lstrip().startswith("'")
            found[binding.key] = node.text() if is_literal else expand(node, ChainMap(variables, found))  # type: ignore[arg-type]
            if (size := size + len(found[binding.key])) > 16 * MAX_BYTES:
                raise LimitError(f"{node.place}: its values are too large", code="compose_too_large")
    return found

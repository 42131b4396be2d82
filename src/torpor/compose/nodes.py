"""YAML values that know their place, so that each error names its line.

Every scalar stays text until its field asks for a type. So `22:22`, `no` and `010` mean what they say.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from torpor.errors import InvalidError, LimitError, TorporError

T = TypeVar("T")
MAX_BYTES = 256 << 10
MAX_VALUES = 50_000  # with each alias expanded
_MAX_DEPTH = 32
_OFF: tuple[object, ...] = ("false", "False", "FALSE", [], {})
_TAG = "tag:yaml.org,2002:"


@dataclasses.dataclass(frozen=True)
class Node:
    value: str | list[Node] | dict[str, Node] | None
    line: str  # as in "compose.yaml, line 3"
    path: str = ""  # as in "services.db.image"

    @property
    def place(self) -> str:
        return f"{self.line}: {self.path[:200]}" if self.path else self.line

    def invalid(self, problem: str, code: str = "compose_invalid") -> InvalidError:
        return InvalidError(f"{self.place}: {problem}", code=code)

    def unsupported(self, why: str) -> InvalidError:
        return self.invalid(why, "compose_unsupported")

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> Node:
        """The value of a key, which is false if there is none."""
        missing = Node(None, self.line, f"{self.path}.{key}".removeprefix("."))
        return self.mapping().get(key, missing)

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.invalid("this takes a single value")
        return self.value

    def read(self, kind: type[T]) -> T:
        try:
            return TypeAdapter(kind).validate_python(self.text())
        except ValidationError as error:
            raise self.invalid(f"{self.text()[:80]!r} does not fit: {error.errors()[0]['msg']}") from None

    def flag(self, default: bool = False) -> bool:
        return self.read(bool) if self else default

    def choice(self, *choices: str) -> str:
        """One of `choices`, in any letter case. The first is the default."""
        if (chosen := self.text().lower() if self else choices[0]) not in choices:
            raise self.invalid(f"{chosen[:80]!r} is not one of {', '.join(choices)}")
        return chosen

    def items(self) -> list[Node]:
        """The items of a list. A single value stands for a list of one."""
        if isinstance(self.value, dict):
            raise self.invalid("this takes a list")
        return self.value if isinstance(self.value, list) else [self] if self else []

    def mapping(self) -> dict[str, Node]:
        if isinstance(self.value, str | list):
            raise self.invalid("this takes a mapping of keys to values")
        return self.value or {}

    def only(self, known: Collection[str]) -> Node:
        """Refuse any other key. One that begins with `x-` is a note, and one that is off asks for nothing."""
        for key, value in self.mapping().items():
            if key not in known and not key.startswith("x-") and value.value not in _OFF:
                close = difflib.get_close_matches(key[:80].lower(), known, 1, 0.8)
                hint = f"did you mean `{close[0]}`?" if close else "remove it to go on without"
                raise value.unsupported(f"Torpor cannot honour `{key[:80]}`; {hint}")
        return self


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Put a place in the file before the message of any error."""
    try:
        yield
    except TorporError as error:
        error.message = f"{place}: {error.message}"
        error.args = (error.message,)
        raise


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LimitError(f"{path} is over {MAX_BYTES >> 10} KiB", code="compose_too_large")
        if not path.is_file():
            raise InvalidError(f"{path} is not a file", code="path_unreadable")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        code = "path_not_found" if isinstance(error, FileNotFoundError) else "path_unreadable"
        raise InvalidError(f"cannot read {path}: {error.strerror}", code=code) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Node(None, f"{path.name}, line {line}").invalid("this is not UTF-8; save it as that") from None


def load(path: Path, expand: Callable[[Node], str]) -> Node:
    """Parse a file. `expand` gives each text its variables."""
    return _parse(read_text(path), path.name, expand)


def of_mapping(values: Mapping[str, Any], name: str, expand: Callable[[Node], str]) -> Node:
    """Read a mapping as the file that would hold it. Errors call it `name`."""
    try:
        text = yaml.safe_dump(dict(values), sort_keys=False)
    except (yaml.representer.RepresenterError, RecursionError):
        raise Node(None, name).invalid("this takes only dicts, lists, text, numbers and None") from None
    return _parse(text, name, expand)


def _parse(text: str, name: str, expand: Callable[[Node], str]) -> Node:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f"{name}, line {error.problem_mark.line + 1}" if error.problem_mark else name
        raise Node(None, line).invalid(f"this is not YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = f"{name}, line {len(text[: error.position + 1].splitlines())}"
        raise Node(None, line).invalid(f"this is not YAML: {error.reason}") from None
    except RecursionError:
        raise LimitError(f"{name} is nested too deeply", code="compose_too_large") from None
    return _Converter(name, expand).convert(root, root, "", 0) if root else Node(None, name)


class _Converter:
    def __init__(self, file: str, expand: Callable[[Node], str]) -> None:
        self._file, self._expand, self._values, self._characters = file, expand, 0, 0

    def convert(self, node: yaml.Node, named_by: yaml.Node, path: str, depth: int) -> Node:
        here = Node(None, f"{self._file}, line {named_by.start_mark.line + 1}", path)
        self._values += 1
        if self._values > MAX_VALUES or self._characters > 16 * MAX_BYTES or depth > _MAX_DEPTH:
            raise LimitError(
                f"{here.place}: with its aliases, the file is too large", code="compose_too_large"
            )
        if not node.tag.startswith(_TAG):
            raise here.unsupported(f"Torpor cannot honour the tag {node.tag[:80]}")
        if isinstance(node, yaml.MappingNode):
            return dataclasses.replace(here, value=self._mapping(node, path, depth + 1))
        if isinstance(node, yaml.SequenceNode):
            items = [self.convert(each, each, path, depth + 1) for each in node.value]
            return dataclasses.replace(here, value=items)
        if node.tag == f"{_TAG}null":
            return here
        text = self._expand(dataclasses.replace(here, value=node.value))
        self._characters += max(len(text), len(node.value))
        return dataclasses.replace(here, value=text)

    def _mapping(self, node: yaml.MappingNode, path: str, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                bases = self.convert(value, key, path, depth)
                for base in bases.value if isinstance(bases.value, list) else [bases]:
                    merged = base.mapping() | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise self.convert(key, key, path, depth).invalid("a key must be a single value")
            else:
                found = self.convert(value, key, f"{path[:200]}.{key.value[:200]}".removeprefix("."), depth)
                if own.setdefault(key.value, found) is not found:
                    raise found.invalid("this key is given twice")
        return merged | own

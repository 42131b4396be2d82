"""Follows the profiles as `bash -l -c` does. Nothing here changes anything outside its own variables."""

from __future__ import annotations

import functools
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping

from . import NeedsShellError
from .syntax import EXPANSION, NAME, PIECE, Node, parse

BASH = "/bin/bash"

_MAX_BYTES, _MAX_STEPS = 32 << 10, 2000  # of a file or a value, and in all: the guest agent waits for this
_OWN_PROFILES = (".bash_profile", ".bash_login", ".profile")
_SOME_TEXT = "\0"  # a value of which it is only known that it is not empty
_GIVEN = {"BASH": BASH, "BASH_VERSION": _SOME_TEXT, "PS1": "", "-": "hBc"}
# Variables that bash sets by itself, or that act differently if it has them from its start.
_SPECIAL = re.compile(
    r"(BASH|COMP|EPOCH|HIST|LC_|LD_|OPT|PS\d)\w*|DIRSTACK|E?UID|EXECIGNORE|FUNCNAME|GLOBIGNORE|GROUPS|HOSTNAME"
    r"|(HOST|MACH|OS)TYPE|IFS|LINENO|(OLD)?PWD|PIPESTATUS|POSIX\w+|PPID|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|TERM|_"
)
_ALTERS_BASH = ("BASH", "SHELLOPTS", "POSIX", "GLOBIGNORE", "EXECIGNORE")
_ASSIGNMENT = re.compile(rf"({NAME})=(.*)", re.ASCII | re.DOTALL)
_PIECE, _EXPANSION = re.compile(PIECE, re.ASCII), re.compile(EXPANSION, re.ASCII)
_PARAMETER = re.compile(r"\$\{?(\w+|-)(:?-|:\+|%%|#)?([^}]*)", re.ASCII)
_WOULD_SPLIT = re.compile(r"[\s*?\[\\]")
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
    "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
    "-r": lambda path: os.access(path, os.R_OK),
    "-x": lambda path: os.access(path, os.X_OK),
}


class _Return(Exception):
    def __init__(self, succeeded: bool) -> None:
        self.succeeded = succeeded


def _require(condition: object) -> None:
    if not condition:
        raise NeedsShellError


def _path(text: str) -> str:
    """Check that a path means the same to this process as to the shell."""
    _require(text.startswith("/") and not text.startswith(("/proc", "/dev")) and _SOME_TEXT not in text)
    return text


@functools.lru_cache(maxsize=512)
def _pieces(word: str) -> list[str]:
    pieces = _PIECE.findall(word)
    return pieces if "".join(pieces) == word else [f"'{word}'"]  # such as [ and !=


def _matches(text: str, parts: list[str]) -> bool:
    """Whether the text is these parts with anything between them."""
    if len(parts) == 1:
        return text == parts[0]
    at = len(parts[0])
    for part in parts[1:-1]:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return text.startswith(parts[0]) and text.endswith(parts[-1], at)


class _Shell:
    def __init__(self, env: Mapping[str, str], uid: int) -> None:
        self.values, self.exported = dict(env), set(env)
        self._uid, self._steps, self._succeeded = uid, 0, True

    def _get(self, name: str) -> str | None:
        if name in _GIVEN:
            return _GIVEN[name] or None
        _require(not _SPECIAL.fullmatch(name))
        return self.values.get(name)

    def _set(self, name: str, value: str | None) -> None:
        _require(name.isascii() and name.isidentifier() and not _SPECIAL.fullmatch(name))
        if value is None:
            _require(name not in ("PATH", "HOME", "SHELL"))  # bash would make up its own
            self.values.pop(name, None)
            self.exported.discard(name)
        else:
            _require(_SOME_TEXT not in value)
            self.values[name] = value

    def _substitute(self, text: str) -> str:
        room = _MAX_BYTES

        def value_of(found: re.Match[str]) -> str:
            nonlocal room
            room -= len(value := self._expansion(found[0]))
            _require(room >= 0)
            return value

        return _EXPANSION.sub(value_of, text)

    def _expansion(self, text: str) -> str:
        self._step()
        if (found := _PARAMETER.match(text)) is None:  # $(id -u)
            programs = (f"{_path(folder)}/id" for folder in self.values["PATH"].split(":"))
            _require(next(filter(os.path.exists, programs), None) in ("/usr/bin/id", "/bin/id"))
            return str(self._uid)
        name, operator, argument = found.groups()
        value = self._get(name)
        _require(value != _SOME_TEXT or operator not in ("%%", "#"))
        match operator:
            case "-" if value is None:
                return self._substitute(argument)
            case ":-" if not value:
                return self._substitute(argument)
            case ":+" if value:
                return self._substitute(argument)
            case "%%" if value:
                return value.partition(":")[0]
            case "#" if value:
                return value.split(":", 1)[-1]
        return value or ""

    def _expand(self, word: str, *, splitting: bool = True) -> list[str]:
        """Expand a word into the parts between its wildcards. With `splitting`, it must stay one word."""
        parts, pieces = [""], _pieces(word)
        for index, piece in enumerate(pieces):
            if piece == "*":
                parts.append("")
            elif piece == "~":
                _require(index == 0 and (word == "~" or word.startswith("~/")))
                parts[-1] += self.values["HOME"]
            elif piece[0] == "$":
                parts[-1] += (value := self._substitute(piece))
                _require(not splitting or not _WOULD_SPLIT.search(value))
            else:
                parts[-1] += self._substitute(piece[1:-1]) if piece[0] == '"' else piece.strip("'")
            _require(len(parts[-1]) <= _MAX_BYTES)
        _require(not splitting or parts != [""] or word[0] in "'\"")  # or the word would vanish
        return parts

    def _text(self, word: str, *, splitting: bool = True) -> str:
        parts = self._expand(word, splitting=splitting)
        _require(len(parts) == 1 or not splitting)
        return "*".join(parts)

    def _listed(self, word: str) -> Iterator[str]:
        if len(parts := self._expand(word)) == 1:
            yield parts[0]
            return
        folder, _, start = _path(parts[0]).rpartition("/")
        order = next(filter(None, map(self.values.get, ("LC_ALL", "LC_COLLATE", "LANG"))), "C")
        _require(order in ("C", "C.UTF-8", "POSIX") and not re.search("[/\0]", "".join(parts[1:])))
        names = [name for name in os.listdir(f"{folder}/") if _matches(name, [start, *parts[1:]])]
        _require(names and all(name.isascii() and name[0] != "." for name in names))
        yield from (f"{folder}/{name}" for name in sorted(names))

    def _step(self) -> None:
        self._steps += 1
        _require(self._steps <= _MAX_STEPS)

    def source(self, path: str) -> bool:
        _require(stat.S_ISREG(os.stat(_path(path)).st_mode))
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            data = file.read(_MAX_BYTES)
        _require(len(data) < _MAX_BYTES and b"\0" not in data)
        try:
            return self._run(parse(os.fsdecode(data)))
        except _Return as returned:
            return returned.succeeded

    def _run(self, node: Node) -> bool:
        """Run a command, and tell whether it succeeded."""
        self._step()
        succeeded = True
        match node:
            case "simple", words:
                succeeded = self._simple(words)
            case "list", commands:
                for command in commands:
                    succeeded = self._run(command)
            case "&&", first, second:
                succeeded = self._run(first) and self._run(second)
            case "||", first, second:
                succeeded = self._run(first) or self._run(second)
            case "!", command:
                succeeded = not self._run(command)
            case "if", condition, then, otherwise:
                succeeded = self._run(then if self._run(condition) else otherwise)
            case "while", condition, body:
                while self._run(condition):
                    succeeded = self._run(body)
            case "for", name, words, body:
                for value in [value for word in words for value in self._listed(word)]:
                    self._set(name, value)
                    succeeded = self._run(body)
            case "case", word, arms:
                succeeded = self._case(self._text(word, splitting=False), arms)
            case _:
                raise NeedsShellError
        self._succeeded = succeeded
        return succeeded

    def _case(self, subject: str, arms: list[tuple[list[str], Node]]) -> bool:
        for patterns, body in arms:
            for parts in map(self._expand, patterns):
                _require(_SOME_TEXT not in "".join([subject, *parts]))
                if _matches(subject, parts):
                    return self._run(body)
        return True

    def _simple(self, words: list[str]) -> bool:
        match words:
            case ["true" | ":"]:
                pass
            case ["mesg", "n", "2> /dev/null" | "2>/dev/null"]:  # which fails, with no terminal
                return False
            case ["[", *operands, "]"] | ["test", *operands]:
                _require(not any(each.startswith("2>") for each in operands))
                return self._test([self._text(each) for each in operands])
            case ["." | "source", word]:
                return self.source(self._text(word))
            case ["return"] | ["return", "0"]:
                raise _Return(self._succeeded or len(words) == 2)
            case ["unset", *names]:
                for name in names:
                    self._set(name, None)
            case ["export", *given] if given:
                for name, value in [self._exported(word) for word in given]:  # all are expanded first
                    self._set(name, value)
                    self.exported.add(name)
            case _:
                for word in words:
                    self._set(*self._assigned(word))
        return True

    def _assigned(self, word: str) -> tuple[str, str]:
        if (found := _ASSIGNMENT.fullmatch(word)) is None:
            raise NeedsShellError
        return found[1], self._text(found[2], splitting=False) if found[2] else ""

    def _exported(self, word: str) -> tuple[str, str]:
        return (word, self.values[word]) if word in self.values else self._assigned(word)

    def _test(self, operands: list[str]) -> bool:
        match operands:
            case [text] | ["-n", text]:
                return bool(text)
            case ["-z", text]:
                return not text
            case [operator, path] if operator in _FILE_TESTS:
                return _FILE_TESTS[operator](_path(path))
            case [left, "=" | "==" | "!=" as operator, right] if _SOME_TEXT not in left + right:
                return (left == right) == (operator != "!=")
            case [left, "-eq" | "-ne" as operator, right] if re.fullmatch(
                "[0-9]{1,10} [0-9]{1,10}", f"{left} {right}"
            ):
                return (int(left) == int(right)) == (operator == "-eq")
            case ["!", operator, _] if operator in ("-n", "-z", *_FILE_TESTS):
                return not self._test(operands[1:])
        raise NeedsShellError


def login_environment(env: Mapping[str, str], uid: int) -> dict[str, str] | None:
    """The variables of a login shell that starts with `env`, or None if its profiles do more than set them.

    Call it while acting as the shell's user.
    """
    if any(name.startswith(_ALTERS_BASH) for name in env) or not os.access(BASH, os.X_OK):
        return None
    shell = _Shell(env, uid)
    try:
        if os.path.lexists("/etc/profile"):
            shell.source("/etc/profile")
        own = (f"{_path(shell.values['HOME'])}/{name}" for name in _OWN_PROFILES)
        if found := next(filter(os.path.lexists, own), None):
            shell.source(found)
        _require(os.access(shell.values["HOME"], os.X_OK) or not os.path.lexists(shell.values["HOME"]))
    except (NeedsShellError, OSError, ValueError, RecursionError):
        return None
    # The command would see a variable that is not exported, but no environment can pass that on.
    return shell.values if shell.exported == shell.values.keys() else None

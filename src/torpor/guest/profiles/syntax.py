"""Parses the part of the shell's language that `evaluation` can follow. Words stay as they were written."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

from . import NeedsShellError

# A kind, such as "if", and the parts of that kind of command.
Node = tuple[Any, ...]

# Each pattern can match in only one way, so none backtracks far. Python 3.11.2 gets possessive groups wrong.
_PLAIN = r"[\w:/.,@%+=-]"
NAME = r"[A-Za-z_]\w*(?!\w)"
_OPERATION = rf"(?::?-|:\+)(?:[\w:/.-]|\${NAME})*|%%:\*|#\*:"
EXPANSION = rf"\$(?:{NAME}|-|\(id -u\)|\{{{NAME}(?:{_OPERATION})?\}})"
PIECE = rf"""{_PLAIN}+(?!{_PLAIN})|[*~]|'[^']*'|"(?:[^"$`\\]|{EXPANSION})*"|{EXPANSION}"""
_WORD = re.compile(rf"(?:{PIECE})+|\[|\]|!=?", re.ASCII)
_TOKEN = re.compile(
    r"[ \t]*(?:#[^\n]*(?=\n))?"
    rf"(\n|;;|;|&&|\|\||[|)]|2> ?/dev/null(?=[ \n])|(?:{_WORD.pattern})(?=[ \t\n;&|)]))",
    re.ASCII,
)
_CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", ";;")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._ahead: str | None = None

    def peek(self) -> str:
        """The next token, or "" at the end."""
        if self._ahead is None and self._at < len(self._text):
            if (found := _TOKEN.match(self._text, self._at)) is None:
                raise NeedsShellError
            self._ahead, self._at = found[1], found.end()
        return self._ahead or ""

    def take(self, *wanted: str) -> str:
        """Consume the next token and return it, if it is one of these."""
        if (token := self.peek()) not in wanted:
            return ""
        self._ahead = None
        return token

    def _expect(self, *wanted: str) -> str:
        if not (token := self.take(*wanted)):
            raise NeedsShellError
        return token

    def _word(self) -> str:
        if not _WORD.fullmatch(self.peek()):
            raise NeedsShellError
        return self.take(self.peek())

    def _words(self) -> list[str]:
        words = []
        while self.peek() not in ("", "\n", ";", ";;", "&&", "||", "|", ")"):
            words.append(self.take(self.peek()))
        return words

    def skip_lines(self) -> None:
        while self.take("\n"):
            pass

    def line(self) -> Node:
        """What bash parses before it runs any of it."""
        commands = [self._chain()]
        while self._expect(";", "\n") == ";" and not self.take("\n"):
            commands.append(self._chain())
        return "list", commands

    def _list(self, *, may_be_empty: bool = False) -> Node:
        commands = []
        self.skip_lines()
        while self.peek() not in _CLOSERS:
            commands.append(self._chain())
            if not self.take(";", "\n"):
                break
            self.skip_lines()
        if not commands and not may_be_empty:
            raise NeedsShellError
        return "list", commands

    def _chain(self) -> Node:
        node = self._command()
        while operator := self.take("&&", "||"):
            self.skip_lines()
            node = operator, node, self._command()
        return node

    def _command(self) -> Node:
        match self.take("if", "while", "for", "case", "!"):
            case "if":
                return self._if()
            case "while":
                return "while", self._list(), self._body()
            case "for":
                name, _, words = self._word(), self._expect("in"), []
                while not self.take(";", "\n"):
                    words.append(self._word())
                self.skip_lines()
                return "for", name, words, self._body()
            case "case":
                return self._case()
            case "!":
                return "!", self._command()
        if self.peek() in (*_CLOSERS, "in", "until", "select", "function") or not (words := self._words()):
            raise NeedsShellError
        return "simple", words

    def _if(self) -> Node:
        condition, _, then = self._list(), self._expect("then"), self._list()
        if self.take("elif"):
            return "if", condition, then, self._if()
        otherwise = self._list() if self.take("else") else ("list", [])
        self._expect("fi")
        return "if", condition, then, otherwise

    def _body(self) -> Node:
        _, body, _ = self._expect("do"), self._list(), self._expect("done")
        return body

    def _case(self) -> Node:
        subject, _, arms = self._word(), self._expect("in"), []
        self.skip_lines()
        while not self.take("esac"):
            patterns = [self._word()]
            while self._expect("|", ")") == "|":
                patterns.append(self._word())
            arms.append((patterns, self._list(may_be_empty=True)))
            if self.peek() != "esac":
                self._expect(";;")
            self.skip_lines()
        return "case", subject, arms


@functools.lru_cache(maxsize=64)
def parse(text: str) -> Node:
    """Parse a file as far as possible. A `return` may spare the rest, as that of the usual .bashrc does."""
    parser, lines = _Parser(text + "\n"), list[Node]()
    with contextlib.suppress(NeedsShellError):
        while True:
            parser.skip_lines()
            if not parser.peek():
                return "list", lines
            lines.append(parser.line())
    return "list", [*lines, ("unknown",)]

"""Reads a Dockerfile into instructions, and refuses what Torpor cannot build before any work is done."""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dockerfile_parse import DockerfileParser  # type: ignore[import-untyped]

from torpor.errors import InvalidError, LimitError
from torpor.images import words

MAX_BYTES = 1 << 20

_MAX_INSTRUCTIONS = 500
_MAX_INSTRUCTION_LENGTH = 100_000
_COPY_FLAGS = ("chown", "chmod", "link")
_FLAGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("RUN", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "EXPOSE", "LABEL", "CMD", "ENTRYPOINT"), ()
    ),
    "FROM": ("platform",),
    "COPY": _COPY_FLAGS,
    "ADD": _COPY_FLAGS,
}
_COMMANDS = ("RUN", "CMD", "ENTRYPOINT", "SHELL")
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s*")
_HEREDOC = re.compile(r"""\d*<<-?["']?[A-Za-z_]""")
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(.*?)\s*", re.IGNORECASE)


def refusal(line: int, reason: object, code: str = "dockerfile_invalid") -> InvalidError:
    return InvalidError(f"Dockerfile line {line}: {reason}", code=code)


def unsupported(line: int, what: str, advice: str = "remove it") -> InvalidError:
    return refusal(line, f"{what} is not supported; {advice}", "dockerfile_unsupported")


@dataclass(frozen=True)
class Instruction:
    line: int
    keyword: str
    flags: dict[str, str]
    text: str
    array: list[str] | None  # the arguments, if they are written as JSON
    escape: str

    @property
    def words(self) -> list[str]:
        return words.split(self.text, self.escape) if self.array is None else self.array

    @contextlib.contextmanager
    def reporting_line(self) -> Iterator[None]:
        """Turn a ValueError in the block into an error that names this instruction's line."""
        try:
            yield
        except ValueError as error:
            raise refusal(self.line, f"{self.keyword}: {error}") from None

    def pairs(self) -> list[tuple[str, str]]:
        """The names and values of ENV or LABEL, still quoted."""
        found = self.words
        if "=" not in found[0] and len(found) > 1:
            return [(found[0], self.text.removeprefix(found[0]).strip())]
        if not all(word.find("=") > 0 for word in found):
            raise ValueError("write NAME=value, with quotes round a value that has spaces")
        return [(name, value) for name, _, value in (word.partition("=") for word in found)]


def _array(text: str) -> list[str] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list) and all(isinstance(item, str) for item in value):
            return value
    return None


def _instruction(line: int, keyword: str, text: str, escape: str) -> Instruction:
    if keyword not in _FLAGS:
        raise unsupported(
            line, f"the instruction {keyword[:40]!r}", f"Torpor builds {', '.join(sorted(_FLAGS))}"
        )
    if len(text) > _MAX_INSTRUCTION_LENGTH or "\0" in text:
        raise refusal(
            line, f"an instruction holds at most {_MAX_INSTRUCTION_LENGTH:,} characters, and no NUL"
        )
    flags = {}
    while flag := _FLAG.match(text):
        if (name := flag[1].lower()) not in _FLAGS[keyword]:
            raise unsupported(line, f"{keyword} --{name[:40]}")
        flags[name], text = flag[2] or "", text[flag.end() :]
    if not text:
        raise refusal(line, f"{keyword} needs an argument")
    array = _array(text) if keyword in (*_COMMANDS, "COPY", "ADD") else None
    instruction = Instruction(line, keyword, flags, text, array, escape)
    with instruction.reporting_line():
        _check(instruction)
    return instruction


def _check(instruction: Instruction) -> None:
    keyword, found = instruction.keyword, instruction.words
    if keyword in ("RUN", "COPY", "ADD") and instruction.array is None and any(map(_HEREDOC.match, found)):
        raise unsupported(instruction.line, "a here-document", "COPY a file instead")
    if keyword == "ADD" and any(re.match(r"""["']?(\w+://|git@)""", word) for word in found[:-1]):
        raise unsupported(instruction.line, "ADD of a URL", "fetch it with RUN")
    if keyword in ("COPY", "ADD") and len(found) < 2:
        raise ValueError("give a source and a destination")
    if keyword == "FROM" and not (len(found) == 1 or (len(found) == 3 and found[1].upper() == "AS")):
        raise ValueError("give one image")
    if keyword == "USER" and len(found) != 1:
        raise ValueError("give one user")
    if (keyword == "SHELL" and not instruction.array) or (keyword == "RUN" and not found):
        raise ValueError('write a list such as ["/bin/bash", "-c"]')
    if keyword in ("ENV", "LABEL"):
        instruction.pairs()
    if keyword not in _COMMANDS and instruction.array is None:
        words.expand(instruction.text, None, instruction.escape)


def _tidied(lines: list[str], escape: str) -> bytes:
    """Rewrite the text so that dockerfile-parse reads it as Docker would. Line numbers stay.

    The library ends a continued instruction at an empty line, drops an instruction without arguments or
    one that is continued into the end of the file, and misses an escape directive after an unknown one.
    """
    tidy = [f"# escape={escape}"]
    continued = False
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            tidy.append("#")
            continue
        line = line.rstrip()
        if not continued and len(line.split()) == 1:
            line = f"{line.removesuffix(escape)} {escape if line.endswith(escape) else ''}"
        continued = line.endswith(escape)
        tidy.append(line)
    return "\n".join([*tidy, " ", ""]).encode(errors="replace")


def parse(text: str) -> list[Instruction]:
    if len(text) > MAX_BYTES:
        raise LimitError("the Dockerfile is larger than 1 MiB", code="dockerfile_too_large")
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if len(line) > 1000 or not (directive := _DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "escape" and (escape := directive[2]) not in ("\\", "`"):
            raise refusal(number, "the escape character must be \\ or `")
    instructions: list[Instruction] = []
    staged = False
    for entry in DockerfileParser(fileobj=io.BytesIO(_tidied(lines, escape))).structure:
        number, keyword = entry["startline"], entry["instruction"]
        if keyword == "COMMENT" and entry["content"].startswith("#"):
            continue
        if len(instructions) == _MAX_INSTRUCTIONS:
            raise refusal(number, f"a Dockerfile may have {_MAX_INSTRUCTIONS} instructions")
        if keyword == "FROM" and staged:
            raise unsupported(
                number, "a second stage", "build the first stage's files beforehand, and COPY them"
            )
        instructions.append(_instruction(number, keyword, entry["value"].strip(), escape))
        if not (staged := staged or keyword == "FROM") and keyword != "ARG":
            raise refusal(number, "FROM must come first")
    if not staged:
        raise refusal(1, "there is no FROM instruction")
    return instructions

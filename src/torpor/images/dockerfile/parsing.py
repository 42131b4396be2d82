"""Reads a Dockerfile into instructions, and refuses what Torpor cannot build before any work is done."""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    parse_dockerfile_ast,
)

from torpor.errors import InvalidError, LimitError
from torpor.images.dockerfile import words

MAX_BYTES = 1 << 20
MAX_STAGES = 100

_MAX_INSTRUCTIONS = 500
_MAX_INSTRUCTION_LENGTH = 100_000
_MAX_FLAGS = 64
_COPY_FLAGS = ("chown", "chmod", "link", "exclude")
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security"),
    "COPY": (*_COPY_FLAGS, "from", "parents"),
    "ADD": (*_COPY_FLAGS, "checksum", "unpack", "keep-git-dir"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_SWITCHES = ("link", "parents", "unpack", "keep-git-dir")
_CHOICES = {"network": ("default", "none"), "security": ("sandbox",)}
_NOT_EXPANDED = ("RUN", "CMD", "ENTRYPOINT", "SHELL", "HEALTHCHECK", "MAINTAINER")
_URL = re.compile(r"""["']?https?://""", re.IGNORECASE)
_GIT = re.compile(r"""["']?(?:git@|git://|ssh://|https?://[^?#]*\.git(?:[?#"']|$))""", re.IGNORECASE)
# The parser's pattern for a directive takes quadratic time on a long line.
_LONG_COMMENT = re.compile(r"\A((?:[^\S\n]*#.{0,1000}\n){0,3}[^\S\n]*#).{1001,}")
_SPACED_MARKER = re.compile(r"""<<(?=[ \t]+["'\\]?([^\s"'<]*))""")
_NO_MARKER = "\ud800"  # stands for `<<` while the text is parsed. No UTF-8 file holds it.


def refusal(line: int, reason: object, code: str = "dockerfile_invalid") -> InvalidError:
    return InvalidError(f"Dockerfile line {line}: {reason}", code=code)


def unsupported(line: int, what: str, advice: str = "remove it") -> InvalidError:
    return refusal(line, f"{what} is not supported; {advice}", "dockerfile_unsupported")


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


@dataclass(frozen=True)
class Instruction:
    line: int
    keyword: str
    title: str  # as it was written, for the log
    flags: dict[str, list[str]]
    words: list[str]  # still quoted. A command in the shell form is one word.
    is_list: bool  # whether they were written as JSON
    heredocs: list[DockerfileHeredoc]
    escape: str

    def flag(self, name: str) -> str:
        return self.flags.get(name, [""])[-1]

    @contextlib.contextmanager
    def reporting_line(self) -> Iterator[None]:
        """Turn a ValueError in the block into an error that names this instruction's line."""
        try:
            yield
        except ValueError as error:
            raise refusal(self.line, f"{self.keyword}: {error}") from None

    def mounts(self) -> list[dict[str, str]]:
        """The options of each `--mount`, with their variables still in them."""
        fields = (csv.reader([text]) for text in self.flags.get("mount", ()))
        split = ((field.partition("=") for field in next(each)) for each in fields)
        return [{name.lower(): value if has else "true" for name, has, value in each} for each in split]

    def origins(self) -> list[str]:
        """The stages and images that it takes files from."""
        return list(filter(None, [self.flag("from"), *(each.get("from") for each in self.mounts())]))

    def paths(self) -> list[str]:
        """The sources of COPY or ADD, less its here-documents."""
        return [word for word in self.words[:-1] if not (self.heredocs and re.match(r"\d*<<", word))]

    def refuse_git(self, source: str) -> None:
        if self.keyword == "ADD" and _GIT.match(source):
            raise unsupported(self.line, "ADD of a Git repository", "write RUN git clone")


def _flags(parsed: DockerfileInstruction) -> dict[str, list[str]]:
    line, keyword = parsed.start_line, parsed.name
    if len(parsed.flags) > _MAX_FLAGS:
        raise refusal(line, f"an instruction may have {_MAX_FLAGS} options")
    flags: dict[str, list[str]] = {}
    for text in parsed.flags:
        name, has_value, value = text.removeprefix("--").partition("=")
        if (name := name.lower()) not in _FLAGS.get(keyword, ()):
            raise unsupported(line, f"{keyword} --{name[:40]}")
        if name in _SWITCHES:
            if (value := value.lower() if has_value else "true") not in ("true", "false"):
                raise refusal(line, f"--{name} is true or false")
        elif not has_value:
            raise refusal(line, f"write --{name}=VALUE")
        elif name in _CHOICES and (value := value.lower()) not in _CHOICES[name]:
            raise unsupported(line, f"{keyword} --{name}={value[:40]}")
        flags.setdefault(name, []).append(value)
    return flags


def _hide_shifts(text: str) -> str:
    """Hide each `<< WORD` that no line ends, as in `$((1 << 20))`, which would open a here-document."""
    lines = set(text.split("\n"))
    return _SPACED_MARKER.sub(lambda found: "<<" if found[1] and found[1] in lines else _NO_MARKER, text)


def _restore_shifts(parsed: DockerfileInstruction) -> None:
    parsed.original, *parsed.args = (
        each.replace(_NO_MARKER, "<<") for each in (parsed.original, *parsed.args)
    )
    parsed.flags = [each.replace(_NO_MARKER, "<<") for each in parsed.flags]
    for document in parsed.heredocs:
        document.content = document.content.replace(_NO_MARKER, "<<")


def _instruction(parsed: DockerfileInstruction, escape: str) -> Instruction:
    line, keyword = parsed.start_line, parsed.name
    if keyword == "ONBUILD":
        raise unsupported(line, "ONBUILD", "put the instruction in the Dockerfile that builds on this image")
    text = parsed.original + "".join(each.content for each in parsed.heredocs)
    if len(text) > _MAX_INSTRUCTION_LENGTH or "\0" in text:
        raise refusal(
            line, f"an instruction holds at most {_MAX_INSTRUCTION_LENGTH:,} characters, and no NUL"
        )
    if not (parsed.args or (parsed.json and keyword in ("CMD", "ENTRYPOINT"))):
        raise refusal(line, f"{keyword} needs an argument")
    shown = " ".join([keyword, *parsed.original.split()[1:]])[:2000]
    title = re.sub(r"://[^/@ ]*@", "://", shown)[:200]  # without the login of a URL
    flags = _flags(parsed)
    instruction = Instruction(line, keyword, title, flags, parsed.args, parsed.json, parsed.heredocs, escape)
    with instruction.reporting_line():
        _check(instruction)
    return instruction


def _check(instruction: Instruction) -> None:
    keyword, found = instruction.keyword, instruction.words
    if keyword in ("COPY", "ADD"):
        if len(found) < 2 or (instruction.heredocs and found[-1].startswith("<<")):
            raise ValueError("give a source and a destination")
        for source in instruction.paths():
            instruction.refuse_git(source)
    if any("$" in origin for origin in instruction.origins()):
        raise ValueError("`from` takes no variable; write FROM $NAME AS stage, and name that stage")
    if keyword == "FROM" and not (len(found) == 1 or (len(found) == 3 and found[1].upper() == "AS")):
        raise ValueError("give one image")
    if keyword in ("USER", "STOPSIGNAL") and len(found[0].split()) != 1:
        raise ValueError("give one word")
    if keyword == "SHELL" and not instruction.is_list:
        raise ValueError('write a list such as ["/bin/bash", "-c"]')
    if keyword == "HEALTHCHECK" and (found[0].upper(), len(found) > 1) not in (
        ("CMD", True),
        ("NONE", False),
    ):
        raise ValueError("write CMD and a command, or NONE")
    if keyword not in _NOT_EXPANDED and not instruction.is_list:
        for word in found:
            words.expand(word, None, instruction.escape)


def parse(text: str) -> list[Instruction]:
    if len(text) > MAX_BYTES:
        raise LimitError("the Dockerfile is larger than 1 MiB", code="dockerfile_too_large")
    text = _LONG_COMMENT.sub(r"\1", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    try:
        tree = parse_dockerfile_ast(_hide_shifts(text))
    except DockerfileSyntaxError as error:
        reason = str(error).partition(": ")[2][:200].replace(_NO_MARKER, "<<")
        if reason == "unterminated heredoc":
            reason = "a here-document has no end; its last line holds its word alone, with no spaces"
        code = "dockerfile_unsupported" if reason.startswith("unknown instruction") else "dockerfile_invalid"
        raise refusal(error.line or 1, reason, code) from None
    except RecursionError:
        line = text.count("\n", 0, max(0, text.find("[["))) + 1
        raise refusal(line, "lists are nested too deeply") from None
    instructions: list[Instruction] = []
    stages = 0
    for parsed in tree.instructions:
        if len(instructions) == _MAX_INSTRUCTIONS:
            raise refusal(parsed.start_line, f"a Dockerfile may have {_MAX_INSTRUCTIONS} instructions")
        if (stages := stages + (parsed.name == "FROM")) > MAX_STAGES:
            raise refusal(parsed.start_line, f"a Dockerfile may have {MAX_STAGES} stages")
        _restore_shifts(parsed)
        instructions.append(_instruction(parsed, tree.escape_token))
        if not stages and parsed.name != "ARG":
            raise refusal(parsed.start_line, "FROM must come first")
    if not stages:
        raise refusal(1, "there is no FROM instruction")
    return instructions


def context_paths(instructions: Sequence[Instruction]) -> list[str]:
    """The patterns by which the instructions name files of the build context."""
    paths = []
    for each in instructions:
        if each.keyword in ("COPY", "ADD") and not each.flag("from"):
            paths += [path for path in each.paths() if not is_url(path)]
        for mount in each.mounts():
            kind = mount.get("type", "bind").lower()
            if (kind == "bind" or "$" in kind) and not mount.get("from"):
                paths.append(mount.get("source") or mount.get("src") or ".")
    return paths

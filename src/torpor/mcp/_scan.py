"""A program that reads a range of lines or searches files inside a sandbox, so that only the answer leaves.

The server sends this source to the guest agent's Python 3.11, which has only the standard library. Each job
yields the lines of a reply, of about `room` bytes at most, and holds a bounded part of any file.
"""

from __future__ import annotations

import codecs
import fnmatch
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

_BLOCK = 1 << 20
_LONGEST_LINE = 4 << 20  # only so much of a line is searched
_EXCERPT = 300  # characters of a matching line
_BULKY = (".git", ".venv", "node_modules")
_NOT_FILES = ("/proc", "/sys", "/dev", "/.torpor")
_GLOB_PIECE = re.compile(r"\*\*/|\*\*|\{[^{}]*\}|\[[^\]]+\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _text(line: bytes) -> str:
    return line.removesuffix(b"\n").removesuffix(b"\r").decode(errors="replace")


def _skip_bom(file: BinaryIO) -> None:
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)


def _skip_lines(file: BinaryIO, count: int) -> int:
    """Move past `count` lines, and return how many there were."""
    passed, unended = 0, False
    while passed < count and (block := file.read(_BLOCK)):
        if (ends := block.count(b"\n")) >= count - passed:
            file.seek(-len(block.split(b"\n", count - passed)[-1]), os.SEEK_CUR)
            return count
        passed, unended = passed + ends, not block.endswith(b"\n")
    return passed + unended


def lines(path: str, room: int, first: int, last: int | None) -> Iterator[str]:
    with open(path, "rb") as file:
        _skip_bom(file)
        passed = _skip_lines(file, first - 1)
        for number in itertools.count(first) if last is None else range(first, last + 1):
            start = file.tell()
            if not (line := file.readline(room + 1)):
                count = passed + number - first
                yield f"[the file has {count} line{'s' * (count != 1)}]"
                return
            if len(line) <= room:
                yield (shown := f"{number}\t{_text(line)}")
                room = max(0, room - len(shown.encode()) - 1)
            elif number > first:
                yield f"[... more follows; next start_line={number} ...]"
                return
            else:
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                yield f"{number}\t{decoder.decode(line[:room])}"
                offset = start + room - len(decoder.getstate()[0])
                yield f"[... this line goes on at offset={offset}; next start_line={number + 1} ...]"
                return


def _glob_pattern(glob: str) -> str:
    def translate(found: re.Match[str]) -> str:
        if len(piece := found[0]) == 1 or piece in _WILDCARDS:
            return _WILDCARDS.get(piece) or re.escape(piece)
        if piece.startswith("{"):
            return f"(?:{'|'.join(map(_glob_pattern, piece[1:-1].split(',')))})"
        return fnmatch.translate(piece).removesuffix(r"\Z")

    return _GLOB_PIECE.sub(translate, glob)


def _files(top: str, skip: Callable[[str, str], None]) -> Iterator[str]:
    """Yield the regular files below a folder, relative to it. A folder's own come first, by name."""
    folders = [""]
    while folders:
        folder, inner = folders.pop(), []
        try:
            with os.scandir(os.path.join(top, folder)) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError:
            skip("unreadable", folder or ".")
            continue
        for entry in entries:
            name = os.path.join(folder, entry.name)
            if entry.is_file(follow_symlinks=False):
                yield name
            elif entry.is_dir(follow_symlinks=False) and entry.path not in _NOT_FILES:
                if entry.name in _BULKY:
                    skip("not searched unless given as path", name)
                else:
                    inner.append(name)
        folders += reversed(inner)


def _matches(path: str, wanted: re.Pattern[str], skip: Callable[[str], None]) -> Iterator[str]:
    with open(path, "rb") as file:
        if b"\0" in file.read(8192):
            return skip("binary")
        file.seek(0)
        _skip_bom(file)
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            if len(line) == _LONGEST_LINE and not line.endswith(b"\n") and _skip_lines(file, 1):
                skip("searched only in the first 4 MiB of a line")
            if found := wanted.search(text := _text(line)):
                start = max(0, min(found.start() - _EXCERPT // 3, len(text) - _EXCERPT))
                end = start + _EXCERPT
                yield f"{number}:{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}"


def search(
    path: str,
    room: int,
    shown: str,
    pattern: str | None,
    glob: str | None,
    literal: bool,
    ignore_case: bool,
    limit: int,
) -> Iterator[str]:
    """Search below `path`, which the caller knows as `shown`."""
    flags, glob = re.IGNORECASE if ignore_case else 0, glob or "*"
    wanted = re.compile(re.escape(pattern) if literal else pattern, flags) if pattern else None
    named = re.compile(
        _glob_pattern(glob.removeprefix("./") if "/" in glob else f"**/{glob}"), flags | re.DOTALL
    )
    top, skipped = os.path.realpath(path), dict[str, list[str]]()
    if os.path.isdir(top):
        shown = "" if shown == "." else shown
    elif not os.path.isfile(top):
        sys.exit(f"{shown!r} is neither a folder nor a regular file.")

    def label(name: str) -> str:
        return os.path.join(shown, name) if name else shown

    def skip(why: str, name: str) -> None:
        if len(names := skipped.setdefault(why, [])) < 4 and label(name)[-200:] not in names:
            names.append(label(name)[-200:] if len(names) < 3 else "and more")

    def results(name: str) -> Iterator[str]:
        if wanted is None:
            yield label(name)
            return
        try:
            for found in _matches(
                os.path.join(top, name) if name else top, wanted, lambda why: skip(why, name)
            ):
                yield f"{label(name)}:{found}"
        except OSError:
            skip("unreadable", name)

    names = filter(named.fullmatch, _files(top, skip)) if os.path.isdir(top) else [""]
    count = 0
    for count, result in enumerate(itertools.chain.from_iterable(map(results, names)), 1):
        room -= len(result.encode(errors="replace")) + 1
        if count > limit or room < 0:
            step = "narrow the search" if room < 0 else "narrow the search, or raise limit"
            yield f"[... more than these {count - 1} match; {step} ...]"
            break
        yield result
    if not count:
        yield "No matches."
    yield from (f"[{why}: {', '.join(names)}]" for why, names in skipped.items())


def main(job: str, request: str) -> None:
    jobs: dict[str, Callable[..., Iterator[str]]] = {"lines": lines, "search": search}
    try:
        for line in jobs[job](**json.loads(request)):
            sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"The pattern is not a regular expression: {error}. For plain text, set literal.")
    except OSError as error:
        sys.exit(f"The file cannot be read: {error.strerror}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

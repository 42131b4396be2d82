"""Tools that read, search, write and edit files."""

import importlib.resources
import json
import posixpath
from typing import Annotated

from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from torpor import AsyncSandbox
from torpor.mcp import endings
from torpor.mcp.toolbox import PAGE, SandboxRef, cut_in_middle, find, text_of, tool, whole_characters

_MAX_PICTURE = 4 << 20
_MAX_EDITED = 8 << 20
_MAX_LINKS = 40
_MAX_PATTERN = 4096
_LINES_SECONDS = 50
_PYTHON = "/.torpor/python/bin/python3"  # the guest agent's, which is there in any image

Path = Annotated[str, Field(description="A relative one starts in /home/user.")]


def _picture_format(start: bytes) -> str | None:
    marks = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff", "gif": (b"GIF87a", b"GIF89a")}
    if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
        return "webp"
    return next((kind for kind, mark in marks.items() if start.startswith(mark)), None)  # type: ignore[arg-type]


async def _scan(
    sandbox: AsyncSandbox, job: str, path: str, timeout: float, late: str, **options: object
) -> str:
    """Run a job of the program `_scan` in the sandbox. `late` says what to do if it reaches its timeout.

    It runs as root, as the other calls on files do.
    """
    request = json.dumps({"path": (await sandbox.files.stat(path)).path, "room": PAGE, **options})
    program = importlib.resources.files("torpor.mcp").joinpath("_scan.py").read_bytes()
    argv = [_PYTHON, "-ISu", "-", job, request]
    done = await sandbox.exec(argv, cwd="/", user="root", stdin=program, timeout=timeout)
    text = text_of(done.stdout_bytes[: 4 * PAGE])  # a byte that is not UTF-8 has become three
    if done.timed_out:
        return f"{text}[... stopped after {timeout:g} s; {late} ...]"
    if done.exit_code or done.truncated:
        why = done.stderr[-1000:].strip() or endings.explanation(done)
        raise ToolError(why or "The reply was lost. Tell the user that the host's disk may be full.")
    return text


@tool(read_only=True)
async def read_file(
    ctx: Context,
    sandbox: SandboxRef,
    path: Path,
    offset: Annotated[int | None, Field(ge=0, description="Read one page from this byte.")] = None,
    start_line: Annotated[int | None, Field(ge=1, description="The first line to read, from 1.")] = None,
    end_line: Annotated[int | None, Field(ge=1, description="The last line to read.")] = None,
) -> str | Image:
    """Read a text file, or look at a picture. A long file is cut in the middle, unless you give a range.

    In a range of lines, each line begins with its number and a tab, which are not in the file.
    """
    if (start_line or end_line) and offset:
        raise ToolError("Give offset or a range of lines, not both.")
    if start_line and end_line and end_line < start_line:
        raise ToolError(f"end_line={end_line} is before start_line={start_line}.")
    files = (found := await find(ctx, sandbox)).files
    data = await files.read(path, offset=offset or 0, length=PAGE + 1)
    if not offset and (kind := _picture_format(data)):
        if len(data := await files.read(path, length=_MAX_PICTURE + 1)) > _MAX_PICTURE:
            raise ToolError("The picture is over 4 MiB. Use exec to make a smaller copy, and read that.")
        return Image(data=data, format=kind)
    if b"\0" in data:
        raise ToolError("This is a binary file. Use exec with `file`, `od` or a program that reads it.")
    if start_line or end_line:
        late = "use offset, which reads from any byte at once"
        return await _scan(found, "lines", path, _LINES_SECONDS, late, first=start_line or 1, last=end_line)
    if len(data) <= PAGE:
        return text_of(data)
    if offset is not None:
        page = whole_characters(data[:PAGE])
        return f"{text_of(page)}\n[... more follows; next offset={offset + len(page)} ...]"
    info = await files.stat(path)
    for _ in range(_MAX_LINKS):
        if info.link is not None:
            info = await files.stat(posixpath.join(posixpath.dirname(info.path), info.link))
    size = info.size
    head = whole_characters(data[: PAGE // 2])
    tail = await files.read(path, offset=max(size - PAGE // 2, len(head)), length=PAGE // 2)
    return cut_in_middle(
        head, tail, max(0, size - len(head) - len(tail)), f"call read_file with offset={len(head)}"
    )


@tool(read_only=True)
async def search_files(
    ctx: Context,
    sandbox: SandboxRef,
    pattern: Annotated[
        str | None,
        Field(
            max_length=_MAX_PATTERN, description="A Python regular expression. Without it, files are listed."
        ),
    ] = None,
    path: Annotated[str, Field(description="A folder or a file. By default /home/user.")] = ".",
    glob: Annotated[
        str | None,
        Field(max_length=_MAX_PATTERN, description="Only such files, as in `*.py` or `src/**/*.{js,ts}`."),
    ] = None,
    literal: Annotated[bool, Field(description="Take the pattern as plain text.")] = False,
    ignore_case: bool = False,
    limit: Annotated[int, Field(ge=1, le=1000, description="The most results.")] = 100,
    timeout: Annotated[float, Field(gt=0, le=600, description="Seconds after which it stops.")] = 30,
) -> str:
    """Find the lines that match a pattern, as `path:line:text`, or find files by name.

    It skips binary files, links, and the folders .git, .venv and node_modules unless `path` is in one.
    """
    options = {"pattern": pattern, "glob": glob, "literal": literal, "ignore_case": ignore_case}
    late = "narrow path or glob, simplify the pattern, or give a longer timeout"
    return await _scan(
        await find(ctx, sandbox), "search", path, timeout, late, shown=path, limit=limit, **options
    )


@tool(destructive=True)
async def write_file(ctx: Context, sandbox: SandboxRef, path: Path, content: str) -> str:
    """Create a text file and its folders, or replace the file whole."""
    written = await (await find(ctx, sandbox)).files.write(path, content)
    return f"wrote {written.size} bytes to {written.path}"


@tool(destructive=True)
async def edit_file(
    ctx: Context,
    sandbox: SandboxRef,
    path: Path,
    old_text: Annotated[str, Field(min_length=1, description="Exactly as it is in the file.")],
    new_text: str,
    replace_all: bool = False,
) -> str:
    """Replace a piece of text that occurs once in a file, or with `replace_all` every occurrence."""
    files = (await find(ctx, sandbox)).files
    if len(data := await files.read(path, length=_MAX_EDITED + 1)) > _MAX_EDITED:
        raise ToolError("The file is over 8 MiB. Use exec with `sed` or a script.")
    old, new = (text.encode(errors="replace") for text in (old_text, new_text))
    if b"\r\n" in data and data.count(b"\n") == data.count(b"\r\n"):  # the file keeps its line ends
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
    if not (count := data.count(old)):
        raise ToolError(
            "old_text is not in the file. Call read_file, and copy the text with its white space."
        )
    if count > 1 and not replace_all:
        raise ToolError(
            f"old_text occurs {count} times. Include more of the lines around it, or set replace_all."
        )
    await files.write(path, data.replace(old, new))
    return f"replaced {count} {'occurrence' if count == 1 else 'occurrences'}"

"""Tools that read, write and edit files."""

import posixpath
from typing import Annotated

from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from torpor.mcp.toolbox import PAGE, SandboxRef, cut_in_middle, find, text_of, tool, whole_characters

_MAX_PICTURE = 4 << 20
_MAX_EDITED = 8 << 20
_MAX_LINKS = 40

Path = Annotated[str, Field(description="A relative one starts in /home/user.")]


def _picture_format(start: bytes) -> str | None:
    marks = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff", "gif": (b"GIF87a", b"GIF89a")}
    if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
        return "webp"
    return next((kind for kind, mark in marks.items() if start.startswith(mark)), None)  # type: ignore[arg-type]


@tool(read_only=True)
async def read_file(
    ctx: Context,
    sandbox: SandboxRef,
    path: Path,
    offset: Annotated[int | None, Field(ge=0, description="Read one page from this byte.")] = None,
) -> str | Image:
    """Read a text file, or look at a picture. A long file is cut in the middle; `offset` pages through it."""
    files = (await find(ctx, sandbox)).files
    data = await files.read(path, offset=offset or 0, length=PAGE + 1)
    if not offset and (kind := _picture_format(data)):
        if len(data := await files.read(path, length=_MAX_PICTURE + 1)) > _MAX_PICTURE:
            raise ToolError("The picture is over 4 MiB. Use exec to make a smaller copy, and read that.")
        return Image(data=data, format=kind)
    if b"\0" in data:
        raise ToolError("This is a binary file. Use exec with `file`, `od` or a program that reads it.")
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

"""Tools that run commands and code."""

import base64
import contextlib
import secrets
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from torpor import AsyncProcess, ProcessInfo, TorporError, WaitTimeoutError
from torpor.mcp import endings
from torpor.mcp.toolbox import PAGE, SandboxRef, cut_in_middle, explain, find, text_of, tool, whole_characters
from torpor.sdk import processes
from torpor.sdk.processes import Chunk, start_body

_PICTURES = 8

ProcessRef = Annotated[str, Field(description="The process's name or id.")]
Cwd = Annotated[str | None, Field(description="By default the user's home, /home/user.")]


def _status(info: ProcessInfo) -> str:
    if info.state == "exited":
        return f"exit code {info.exit_code}"
    restarts = f" after {info.restarts} restart{'s' * (info.restarts > 1)}" if info.restarts else ""
    return f"process {info.name or info.id} is {info.state}{restarts}"


def _line(note: str) -> str:
    return f"[{note}]\n" if note else ""


async def _find_process(ctx: Context, sandbox: str, process: str) -> AsyncProcess:
    found = await find(ctx, sandbox)
    try:
        return await found.process(process)
    except TorporError as error:
        if error.code == "process_not_found" and (why := await endings.last_replacement(found)):
            raise ToolError(f"{explain(error)} {why}") from error
        raise


@tool(destructive=True, open_world=True)
async def exec(
    ctx: Context,
    sandbox: SandboxRef,
    command: Annotated[str, Field(description="A shell command. `sudo` works.")],
    cwd: Cwd = None,
    stdin: str | None = None,
    timeout: Annotated[float, Field(gt=0, description="Seconds after which it is killed.")] = 120,
) -> str:
    """Run a command to its end, and get its exit code and its output, stdout and stderr together.

    Each call has a fresh shell. For a server or anything long, use start_process.
    """
    found = await find(ctx, sandbox)
    body = start_body(command, (stdin or "").encode(errors="replace"), timeout, cwd=cwd)
    first = {
        "method": "POST",
        "path": f"{found._path}/exec/stream",
        "body": body,
        "key": secrets.token_hex(16),
    }
    head, tail, info = bytearray(), bytearray(), None
    try:
        async with contextlib.aclosing(
            processes.read_output(found._client, found._path, first, {"owner": True})
        ) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    space = PAGE // 2 - len(head)
                    head += item.data[:space]
                    tail += item.data[space:]
                    del tail[: -PAGE // 2]
                else:
                    info = item
    except TorporError as error:
        if info is None:
            raise
        last = text_of(bytes(head + tail)[-PAGE // 2 :])
        said = endings.cut_off(error, info.id) + (last and f"\nIts last output:\n{last}")
        raise ToolError(said) from error
    assert info is not None
    beside = await endings.kills_during(found, "exec") if info.exit_code and not info.reason else ""
    status = f"{_status(info)}\n{_line(beside or endings.explanation(info))}"
    if info.output_end <= len(head) + len(tail):
        return status + text_of(bytes(head + tail))
    start = whole_characters(bytes(head))
    how = f'call read_output with process="{info.id}" and offset={max(len(start), info.output_start)}'
    if info.output_start > len(start):
        how += ", since what came before that is no longer kept"
    return status + cut_in_middle(start, bytes(tail), info.output_end - len(start) - len(tail), how)


@tool(destructive=True, open_world=True)
async def start_process(
    ctx: Context,
    sandbox: SandboxRef,
    command: Annotated[str, Field(description="A shell command.")],
    name: Annotated[str | None, Field(description="To find it by later.")] = None,
    cwd: Cwd = None,
    service: Annotated[bool, Field(description="Start it again whenever it dies.")] = False,
) -> dict[str, Any]:
    """Start a command in the background and return at once. It goes on between calls and conversations."""
    process = await (await find(ctx, sandbox)).spawn(command, name, service=service, cwd=cwd)
    return {"id": process.id, "name": process.name, "pid": process.pid}


async def _page(process: AsyncProcess, offset: int) -> tuple[int, bytes]:
    start, data = None, b""
    async with contextlib.aclosing(process.output(offset, follow=False)) as chunks:
        async for chunk in chunks:
            start = chunk.offset if start is None else start
            if len(data := data + chunk.data) > PAGE:
                return start, whole_characters(data[:PAGE])
    return max(offset, 0) if start is None else start, data


@tool(read_only=True)
async def read_output(
    ctx: Context,
    sandbox: SandboxRef,
    process: ProcessRef,
    offset: Annotated[int, Field(description="In bytes. A negative one counts from the end.")] = 0,
    wait: Annotated[float, Field(ge=0, le=300, description="Seconds to wait first for it to exit.")] = 0,
) -> str:
    """Read a page of a process's output, and see whether it still runs. The reply gives the next offset."""
    found = await _find_process(ctx, sandbox, process)
    if wait:
        with contextlib.suppress(WaitTimeoutError):
            await found.wait(wait)
    info = await found.info()  # first, so that the output of one that has exited is all there
    start, data = await _page(found, offset)
    end = start + len(data)
    more = f"; {info.output_end - end} bytes follow" if info.output_end > end else ""
    notes = _line(endings.explanation(info))
    if 0 <= offset < start:
        notes += _line(f"The output before byte {start} is no longer kept. Send long output to a file.")
    return f"{_status(info)}; bytes {start} to {end}{more}; next offset={end}\n{notes}{text_of(data)}"


@tool(read_only=True)
async def list_processes(ctx: Context, sandbox: SandboxRef) -> dict[str, Any]:
    """List the latest processes that start_process began, running or finished."""
    found = [
        each.last_info for each in await (await find(ctx, sandbox)).processes() if each.last_info.background
    ]
    rows = [
        {
            "id": each.id,
            "name": each.name,
            "command": str(each.command)[:200],
            "state": each.state,
            "exit_code": each.exit_code,
        }
        | ({"restarts": each.restarts} if each.restarts else {})
        | ({"reason": why} if (why := endings.explanation(each)) else {})
        for each in found[-50:]
    ]
    return {"processes": rows}


@tool(destructive=True)
async def write_input(
    ctx: Context, sandbox: SandboxRef, process: ProcessRef, text: str, close: bool = False
) -> str:
    """Send text to a process's standard input. End it with a newline to send a line."""
    await (await _find_process(ctx, sandbox, process)).write(text, close=close)
    return "sent"


@tool(destructive=True)
async def kill_process(ctx: Context, sandbox: SandboxRef, process: ProcessRef) -> str:
    """Kill a process and all that it has started. Its output stays readable."""
    await (await _find_process(ctx, sandbox, process)).kill()
    return "killed"


@tool(destructive=True, open_world=True)
async def run_code(
    ctx: Context,
    sandbox: SandboxRef,
    code: str,
    language: Annotated[
        Literal["python", "javascript", "bash"],
        Field(description="Each has its own variables. JavaScript needs Node, which `base` lacks."),
    ] = "python",
    timeout: Annotated[float, Field(gt=0, description="Seconds until it is interrupted.")] = 120,
) -> list[str | Image]:
    """Run code in an interpreter that keeps its variables between calls, as a notebook does.

    The last expression is the result. In the `code-interpreter` image, Python's plots come back as pictures.
    """
    found = await find(ctx, sandbox)
    done = await found.run_code(code, timeout=timeout, language=language)
    parts = [done.stdout, done.stderr, *(each.text or "" for each in done.results)]
    parts += [done.error.traceback or str(done.error)] if done.error else []
    parts += [endings.CELL_TIMED_OUT] if done.timed_out else []
    if "was killed" not in str(done.error):  # or the interpreter's own error has said why
        parts.append(_line(await endings.kills_during(found, "run_code")))
    data = "\n".join(part.rstrip("\n") for part in parts if part).encode(errors="replace")
    text = text_of(data) or "(no output)"
    if len(data) > PAGE:
        await found.files.write(path := f"/tmp/torpor-output/{secrets.token_hex(4)}.txt", data)
        head, tail = whole_characters(data[: PAGE // 2]), data[-PAGE // 2 :]
        how = f'call read_file with path="{path}" and offset={len(head)}'
        text = cut_in_middle(head, tail, len(data) - len(head) - len(tail), how)
    pictures = [
        (kind, picture)
        for each in done.results
        for kind in ("png", "jpeg")
        if (picture := getattr(each, kind))
    ]
    return [
        text,
        *(Image(data=base64.b64decode(picture), format=kind) for kind, picture in pictures[:_PICTURES]),
    ]

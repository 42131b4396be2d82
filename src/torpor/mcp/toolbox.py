"""What the tools share: their declaration, whom they act as, and how errors and long text reach a model."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, ParamSpec, TypeVar

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from torpor import AsyncSandbox, TorporError, wire
from torpor.sdk.client import Client, connect
from torpor.sdk.values import segment

P = ParamSpec("P")
R = TypeVar("R")

PAGE = 16000  # the most bytes of output in one reply

SandboxRef = Annotated[str, Field(description="The sandbox's name or id.")]

# The daemon's messages speak to programmers. These say the same in terms of the tools.
_NEXT_STEPS = {
    "sandbox_not_found": "Call list_sandboxes to see what exists, or create_sandbox.",
    "sandbox_terminated": "Call create_sandbox for a new one.",
    "sandbox_paused": "Somebody paused it on purpose. Ask the user to run `torpor resume`.",
    "sandbox_stopped": "Somebody stopped it on purpose. Ask the user to run `torpor start`.",
    "sandbox_failed": "Call restart to boot it with its last saved files, or rollback to a checkpoint.",
    "sandbox_died": "Call list_sandboxes to see its state. If it has failed, call restart.",
    "group_not_found": "Call list_groups to see what exists, or create_group.",
    "process_lost": "A rollback, promote or restart did that. Run it again if you still need it.",
    "too_many_processes": "Call list_processes, and kill_process for those that you do not need.",
    "disk_full": "Delete files, or call update with a larger disk_mb and then restart.",
    "host_disk_full": "Tell the user that the host's disk is full.",
    "checkpoint_not_found": "Call list_checkpoints to see what exists.",
    "process_not_found": "Call list_processes to see what exists.",
    "file_not_found": "Call search_files to find the path, or write_file to create it.",
    "is_a_folder": "Use exec with `ls` to see what it holds.",
    "forbidden": "You cannot do this yourself. Tell the user what you need.",
    "unauthorized": "Ask the user to check this MCP server's API key.",
}


@dataclass(frozen=True)
class Tool:
    run: Callable[..., Awaitable[Any]]
    annotations: ToolAnnotations


TOOLS: list[Tool] = []


def explain(error: TorporError) -> str:
    """An error's message and code, and what a model can do about it."""
    step = _NEXT_STEPS.get(error.code, "It is safe to try again." if error.retryable else "")
    return f"{error} [{error.code}]. {step}".strip()


def tool(
    *, read_only: bool = False, destructive: bool = False, open_world: bool = False
) -> Callable[[Callable[P, Awaitable[R]]], Callable[P, Awaitable[R]]]:
    def declare(body: Callable[P, Awaitable[R]]) -> Callable[P, Awaitable[R]]:
        @functools.wraps(body)
        async def run(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return await body(*args, **kwargs)
            except TorporError as error:
                raise ToolError(explain(error)) from error

        hints = ToolAnnotations(
            read_only_hint=read_only, destructive_hint=destructive, open_world_hint=open_world
        )
        TOOLS.append(Tool(run, hints))
        return body

    return declare


def as_agent(authorization: str | None) -> Client:
    """A client in the `agent` role, with an HTTP caller's key or else with this process's settings."""
    client = connect(blocking=False)
    credentials = client.headers if authorization is None else {"authorization": authorization}
    return client.with_headers({**credentials, wire.AS_AGENT: "mcp"})


def client_of(ctx: Context) -> Client:
    return as_agent(None if ctx.headers is None else ctx.headers.get("authorization", "Bearer none"))


async def find(ctx: Context, reference: str) -> AsyncSandbox:
    client = client_of(ctx)
    return AsyncSandbox(client, await client.json("GET", f"/sandboxes/{segment(reference)}"))


def text_of(data: bytes) -> str:
    return data.decode(errors="replace")


def whole_characters(data: bytes) -> bytes:
    """Drop a UTF-8 character that was cut off at the end, so that the next page has it whole."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data)
    return data.removesuffix(decoder.getstate()[0])


def cut_in_middle(head: bytes, tail: bytes, left_out: int, how: str) -> str:
    return f"{text_of(head)}\n[... {left_out} bytes left out; {how} ...]\n{text_of(tail)}"

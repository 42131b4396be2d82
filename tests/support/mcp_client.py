"""A model's view of the MCP server, through the official client."""

import contextlib
import os
import sys

from mcp import Client, StdioServerParameters

from support.homes import TORPOR
from torpor.mcp.server import build_server


class Model:
    def __init__(self, client, **defaults):
        self.client, self._defaults = client, defaults

    async def __call__(self, tool, **arguments):
        reply = await self.client.call_tool(tool, self._defaults | arguments)
        assert not reply.is_error, reply.content
        return reply.structured_content or "".join(getattr(part, "text", "") for part in reply.content)

    async def error(self, tool, **arguments):
        reply = await self.client.call_tool(tool, self._defaults | arguments)
        assert reply.is_error, reply.content
        return reply.content[0].text


@contextlib.asynccontextmanager
async def conversation(**options):
    server = StdioServerParameters(command=sys.executable, args=[*TORPOR[1:], "mcp"], env=dict(os.environ))
    async with Client(server, **options) as client:
        yield Model(client)


@contextlib.asynccontextmanager
async def in_process(**defaults):
    """A conversation that starts no process. Every call gets the arguments in `defaults`."""
    async with Client(build_server()) as client:
        yield Model(client, **defaults)

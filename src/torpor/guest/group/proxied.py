"""Serves a request for a member that a program has sent to the proxy.

A program that started before the member joined does not have its name in `NO_PROXY`.
"""

from __future__ import annotations

import asyncio
import re

from ..agent import agent
from .peer import named

_FIRST_BYTES = 64 * 1024
_REQUEST = re.compile(rb"([A-Z]+) (?:http://)?([\w.-]+)(?::(\d{1,5}))?([/?]\S*)? (HTTP/1\.\d\r\n)")
_KEEP_ALIVE = re.compile(rb"(?im)^(?:proxy-)?connection:[ \t]*(?:keep-alive|close)[ \t]*\r\n")


async def serve_if_for_member(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes | None:
    """Serve the connection and return None, or else return the bytes that were read from it."""
    if "group" not in agent.config:
        return b""
    first = await reader.read(_FIRST_BYTES)
    if not (request := _REQUEST.match(first)) or not (peer := named(request[2].decode())):
        return first
    method, _, port, path, version = request.groups(b"")
    fields, gap, body = first[request.end() - 2 :].partition(b"\r\n\r\n")
    if method == b"CONNECT":
        if not gap:
            await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        first = body
    else:
        # One request only, since the next on this connection may be for another host.
        close = b"" if re.search(rb"(?im)^upgrade:", fields) else b"Connection: close\r\n"
        line = b"%s /%s %s" % (method, path.removeprefix(b"/"), version)
        first = line + close + _KEEP_ALIVE.sub(b"", (fields + gap)[2:]) + body
    await peer.carry(int(port or 80), reader, writer, first)
    return None

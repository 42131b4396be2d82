"""How a client reaches a route that is a WebSocket, in the blocking form or the asynchronous one."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from websockets.exceptions import InvalidStatus

from torpor import wire
from torpor.errors import TorporError
from torpor.sdk.client import Client, error_from_reply


@contextlib.contextmanager
def dialling(client: Client, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the URL and the options with which the block connects to a route under /v1."""
    endpoint = client.endpoint
    options: dict[str, Any] = {"compression": None, "proxy": None, "close_timeout": 1}
    # Pings go unanswered behind bytes that a slow reader has yet to take.
    options |= {"additional_headers": client.headers, "ping_timeout": None}
    if not isinstance(context := endpoint.tls(), bool):
        options["ssl"] = context
    with contextlib.ExitStack() as undo:
        if endpoint.socket is not None:
            options |= {"sock": undo.enter_context(socket.socket(socket.AF_UNIX)), "unix": True}
            with wire.short_path(endpoint.socket) as name:
                options["sock"].connect(name)
        yield f"ws{endpoint.url.removeprefix('http')}/v1{path}", options
        undo.pop_all()


def refusal(error: InvalidStatus) -> TorporError:
    reply = error.response
    return error_from_reply(reply.status_code, bytes(reply.body), reply.headers)

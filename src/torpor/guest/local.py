"""The client of the guest agent's socket, for commands in the guest: one line of JSON each way."""

from __future__ import annotations

import json
import socket
from collections.abc import Sequence
from typing import Any

SOCKET = "/.torpor/state/agent.sock"


class LocalError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def connect(method: str, params: dict[str, Any], descriptors: Sequence[int] = ()) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(SOCKET)
    socket.send_fds(connection, [b"\n"], descriptors)
    connection.sendall(json.dumps({"method": method, "params": params}).encode() + b"\n")
    return connection


def answer(connection: socket.socket) -> dict[str, Any]:
    with connection, connection.makefile("rb") as file:
        line = file.readline()
    if not line:
        raise LocalError("stream_reset", "the agent hung up")
    reply = json.loads(line)
    if "error" in reply:
        raise LocalError(reply["error"]["code"], reply["error"]["message"])
    return dict(reply["result"])


def call(method: str, params: dict[str, Any], descriptors: Sequence[int] = ()) -> dict[str, Any]:
    return answer(connect(method, params, descriptors))

"""A sandbox's control socket, which runsc's own commands talk to: one JSON call, with descriptors."""

from __future__ import annotations

import asyncio
import json
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from torpor.errors import UnavailableError

NAME = "guest"
_MAX_REPLY = 1 << 20


def connect(folder: Path) -> socket.socket:
    """Connect to the sandbox's control socket. Raises `OSError` if nothing listens."""
    control, state = socket.socket(socket.AF_UNIX), -1
    try:
        control.setblocking(False)
        state = os.open(folder / "runsc", os.O_PATH)  # the whole path may be too long for a socket
        control.connect(f"/proc/self/fd/{state}/runsc-{NAME}.sock")
    except OSError:
        control.close()
        raise
    finally:
        if state >= 0:
            os.close(state)
    return control


def send(control: socket.socket, method: str, argument: object, descriptors: Sequence[int] = ()) -> None:
    call = json.dumps({"method": method, "arg": argument}).encode()
    if descriptors:
        socket.send_fds(control, [call], descriptors)
    else:
        control.send(call)


async def refusal(control: socket.socket) -> str | None:
    """Read the reply to a call, and return why it failed, or None if it succeeded."""
    reply, loop = b"", asyncio.get_running_loop()
    try:
        while len(reply) < _MAX_REPLY and (piece := await loop.sock_recv(control, 65536)):
            reply += piece
            try:
                answer = json.loads(reply)
            except ValueError:
                continue  # a long error comes in pieces
            return None if answer.get("success") is True else str(answer.get("err") or "no reason given")
    except (OSError, AttributeError, RecursionError):
        pass
    raise UnavailableError("the guest died in the middle of the call", code="sandbox_died")

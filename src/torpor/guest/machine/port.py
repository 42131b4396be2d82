"""The guest's virtio-serial ports. `exchange` speaks to `torpor.runtime.microvm.file_server`."""

from __future__ import annotations

import json
import os
import struct
from typing import Any

_LENGTHS = struct.Struct("<II")


def open_port(number: int) -> int:
    name = next(name for name in os.listdir("/dev") if name.startswith("vport") and name[-1] == str(number))
    return os.open(f"/dev/{name}", os.O_RDWR)


def send(port: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(port, view) :]


def _receive(port: int, count: int) -> bytes:
    parts = []
    while count:
        parts.append(os.read(port, count))
        if not parts[-1]:
            raise EOFError("the host has closed the port")
        count -= len(parts[-1])
    return b"".join(parts)


def exchange(port: int, message: Any, data: bytes = b"") -> tuple[Any, bytes]:
    text = json.dumps(message).encode()
    send(port, _LENGTHS.pack(len(text), len(data)) + text + data)
    text_size, data_size = _LENGTHS.unpack(_receive(port, _LENGTHS.size))
    body = _receive(port, text_size + data_size)
    return json.loads(body[:text_size]), body[text_size:]

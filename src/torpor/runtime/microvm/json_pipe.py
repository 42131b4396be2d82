"""Calls in lines of JSON over a pair of FIFOs: to QEMU's monitor, and to `VmInit` in the guest.

A FIFO outlives the daemon, so it may hold answers to a former one. Ids tell them apart. Both peers may be
hostile, so nothing is read but during a call, and no more than a bounded amount.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from torpor.runtime import children

_MAX_BYTES = 1 << 20


class CallRefused(Exception):
    """The peer answered with an error, or with nonsense."""


class JsonPipe:
    def __init__(self, path: Path) -> None:
        self._reader = os.open(f"{path}.out", os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(f"{path}.in", os.O_RDWR | os.O_NONBLOCK)
        self._unread = b""

    @staticmethod
    def make(path: Path) -> None:
        for end in ("in", "out"):
            os.mkfifo(f"{path}.{end}")
            os.chmod(f"{path}.{end}", 0o666)  # QEMU may be another user. The folders above keep others out.

    def close(self) -> None:
        """Close both FIFOs.

        A call that is under way still sees QEMU end, through its own copy of the descriptor.
        """
        if self._reader >= 0:
            os.close(self._reader)
            os.close(self._writer)
        self._reader = self._writer = -1

    def send(self, command: str, **arguments: Any) -> str:
        """Send a command, and return its id for `answer`."""
        request = {"execute": command, "arguments": arguments, "id": (name := secrets.token_hex(8))}
        if self._writer < 0:
            raise EOFError
        with contextlib.suppress(BlockingIOError):  # a peer that does not read does not answer either
            os.write(self._writer, json.dumps(request).encode() + b"\n")
        return name

    async def answer(self, name: str) -> None:
        """Wait for the answer with this id. Raises `EOFError` once QEMU has ended."""
        budget = _MAX_BYTES
        while budget > 0:
            *lines, rest = self._unread.split(b"\n")
            self._unread = rest[-65536:]
            for index, line in enumerate(lines):
                if name.encode() in line:
                    self._unread = b"\n".join([*lines[index + 1 :], rest])
                    return _check(line)
            if self._reader < 0:
                raise EOFError
            try:
                data = os.read(self._reader, 65536)
            except BlockingIOError:
                with open(os.dup(self._reader), "rb", buffering=0) as copy:
                    await children.readable(copy.fileno())
                continue
            if not data:
                raise EOFError
            self._unread += data
            budget -= len(data)
        raise CallRefused("it sends much, but no answer")

    async def call(self, command: str, timeout: float, **arguments: Any) -> None:
        async with asyncio.timeout(timeout):
            await self.answer(self.send(command, **arguments))


def _check(line: bytes) -> None:
    try:
        answer = json.loads(line)
        if "return" not in answer:
            raise CallRefused(str(answer["error"]["desc"])[:500])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CallRefused("its answer cannot be read") from None

"""The daemon's end of the byte stream to a guest. The format is in `torpor.guest.frames` and `.link`."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import re
import secrets
import termios
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from torpor import errors
from torpor.guest.frames import (
    FILLER,
    MAX_PAYLOAD,
    VERSION,
    Decoder,
    Frame,
    FrameKind,
    ProtocolError,
    dump,
    encode,
    load,
)
from torpor.guest.pipe import Pipe
from torpor.guest.streams import CallError, Handler, Session, Stream, reset_error

__all__ = ["Channel", "Stream", "check_config"]

MAX_GUEST_CALLS = 512
_MAX_UNREAD_BYTES = 96 << 20
_MAX_BYTES_BEFORE_HANDSHAKE = 128 << 20
_FULL_PIPE_BYTES, _SETTLING_SECONDS = 32 << 10, 0.05
_HELLO_BYTES = 160  # of a handshake, beside its config


def check_config(config: dict[str, Any]) -> None:
    """Refuse a config that would not fit in a handshake."""
    if len(dump(config)) > MAX_PAYLOAD - _HELLO_BYTES:
        raise errors.LimitError("the sandbox's environment is over 256 KiB", code="env_too_large")


class Channel:
    """The daemon's calls and streams to one guest agent.

    It outlives any one pipe, so that its streams can go on after the guest has been to disk.

    `handler` serves the guest's calls. `broken` is called when the pipe ends or carries garbage.
    """

    def __init__(self, sandbox_id: str, handler: Handler, broken: Callable[[str], None]) -> None:
        self.sandbox_id = sandbox_id
        self.handler, self.broken = handler, broken
        self._pipe: Pipe | None = None
        self._decoder = Decoder()
        self._nonce = self._tail = b""
        self._skipped = 0
        self._handshake: asyncio.Future[None] | None = None
        self.connected = False
        self.on_send: Callable[[], None] | None = None  # called at every frame for the guest
        self.sent = asyncio.Event()  # set by every such frame, and cleared by whoever waits for one
        self._quiet = False
        self._descriptors: tuple[int, ...] = ()
        self._drained_at = 0.0  # when a read last emptied a pipe that may have blocked the guest agent
        self._begin_session()

    @property
    def idle(self) -> bool:
        return not self._session.streams

    @property
    def calls(self) -> set[str]:
        """The methods of the daemon's calls that are under way."""
        return {stream.method for number, stream in self._session.streams.items() if number % 2}

    @property
    def received(self) -> int:
        """How many frames have come from the guest."""
        return self._session.received

    def give_up(self, error: errors.TorporError) -> None:
        """End the daemon's calls that are under way with this error. New ones can be made."""
        for stream in [each for number, each in self._session.streams.items() if number % 2]:
            stream.reset(CallError(error.code, error.message, type(error).__name__))

    def open(self, method: str, params: dict[str, Any] | None = None, *, quietly: bool = False) -> Stream:
        """Start a call.

        With `quietly` it does not count as activity, and can wait until the guest next runs.
        """
        self._quiet = quietly
        try:
            return self._session.open(method, params)
        finally:
            self._quiet = False

    async def call(self, method: str, params: dict[str, Any] | None = None) -> dict[str, Any]:
        return await self._session.call(method, params)

    def attach(self, reader: int, writer: int) -> None:
        """Watch a pipe. Nothing passes until `greet`."""
        self.detach()
        self._pipe, self._descriptors = Pipe(reader, writer, self._received), (reader, writer)

    async def greet(self, config: dict[str, Any]) -> None:
        """Do the handshake. The streams go on if the guest is where it was left, and are reset if not."""
        if self._pipe is None:
            raise self._translate(reset_error("the guest has gone"))
        self._session.disconnect()
        self.connected, self._skipped, self._decoder = False, 0, Decoder()
        self._nonce = secrets.token_hex(16).encode()
        hello = {"version": VERSION, "nonce": self._nonce.decode(), "session": self._name}
        check_config(config)
        payload = dump(hello | {"received": self._session.received, "config": config})
        self._handshake = asyncio.get_running_loop().create_future()
        self._pipe.discard()
        self._pipe.write(FILLER + encode(FrameKind.HELLO, 0, 0, payload))
        await self._handshake

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """Hold all traffic to and from a frozen guest during the block. No byte is lost.

        What the guest has written is read first, since a save would swallow it. If bytes have only just
        passed, the guest's kernel gets a moment to hear of them.
        """
        with self._pipe.suspended() if self._pipe else contextlib.nullcontext():
            pipes = self._descriptors if self._pipe else ()
            unread = any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)) != bytes(4) for pipe in pipes)
            if unread or time.monotonic() < self._drained_at + _SETTLING_SECONDS:
                await asyncio.sleep(_SETTLING_SECONDS)
            yield

    def detach(self) -> None:
        """Let go of the pipe. Streams stay open."""
        self.connected, self._nonce = False, b""
        self._session.disconnect()
        if self._pipe is not None:
            self._pipe.close()
            self._pipe = None
        if self._handshake is not None and not self._handshake.done():
            self._handshake.set_exception(self._translate(reset_error("the guest ended before it answered")))

    def close(self, error: errors.TorporError) -> None:
        """End every stream with this error."""
        self.detach()
        self._session.close(CallError(error.code, error.message, type(error).__name__))

    def _begin_session(self) -> None:
        self._name = secrets.token_hex(8)
        self._used = False
        self._session = Session(
            self._serve, is_host=True, max_incoming=MAX_GUEST_CALLS, translate=self._translate
        )

    def _translate(self, error: CallError) -> errors.TorporError:
        code = error.code if re.fullmatch(r"[a-z0-9_]{1,64}", error.code) else "internal"
        body = {"kind": error.kind, "code": code, "message": error.message, "sandbox_id": self.sandbox_id}
        return errors.from_json(body)

    async def _serve(self, stream: Stream) -> dict[str, Any] | None:
        try:
            return await self.handler(stream)
        except errors.TorporError as error:
            raise CallError(error.code, error.message, type(error).__name__) from error

    def _write(self, frame: bytes) -> None:
        if self._pipe is not None:
            self._pipe.write(frame)
            if self._quiet:
                return
            self.sent.set()
            if self.on_send is not None:
                self.on_send()

    def _received(self, data: bytes) -> None:
        if len(data) >= _FULL_PIPE_BYTES:
            self._drained_at = time.monotonic()
        try:
            if not data:
                self.detach()
                self.broken("its process ended")
                return
            if not self.connected and (data := self._skip_to_answer(data)) == b"":
                return
            for frame in self._decoder.feed(data):
                if self.connected:
                    self._session.accept(frame)
                else:
                    self._answered(frame)
            if self._pipe is not None and self._pipe.queued_bytes > _MAX_UNREAD_BYTES:
                raise ProtocolError("it sends but does not read")
        except ProtocolError as error:
            self.detach()
            self.broken(f"its agent broke the protocol: {error}")

    def _skip_to_answer(self, data: bytes) -> bytes:
        if self._nonce == b"found":
            return data
        self._skipped += len(data)
        if self._skipped > _MAX_BYTES_BEFORE_HANDSHAKE:
            raise ProtocolError("it does not shake hands")
        data = self._tail + data
        start = data.find(self._nonce) if self._nonce else -1
        if start < 0:
            self._tail = data[-32:]
            return b""
        data, self._nonce, self._tail = data[start + len(self._nonce) :], b"found", b""
        return data

    def _answered(self, frame: Frame) -> None:
        answer = load(frame.payload) if frame.kind is FrameKind.HELLO else {}
        received = answer.get("received")
        if not isinstance(received, int) or answer.get("version") not in range(1, VERSION + 1):
            raise ProtocolError(f"its handshake is not of a version up to {VERSION}")
        if answer.get("continued") is not True:
            if self._used:
                name = self._name
                self._session.close(reset_error("the guest could not continue the call"))
                self._begin_session()
                self._name = name
            received = 0
        if not self._session.can_continue(received):
            raise ProtocolError("it counts frames that were never sent")
        self.connected = self._used = True
        self._session.connect(self._write, received)
        if self._handshake is not None and not self._handshake.done():
            self._handshake.set_result(None)

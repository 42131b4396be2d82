"""Many calls over one byte stream. The daemon and the guest agent run this same code.

A call is a stream: the opener names a method, both sides may send bytes, and the other side closes
it with a result or an error. A sender needs credit from the receiver, so a stalled reader stops
only its own stream. Each side keeps its frames until the peer has counted them, so that a session
can go on over a new pipe after a restore with no byte lost or repeated.
"""

from __future__ import annotations

import asyncio
import logging
import struct
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from .frames import MAX_PAYLOAD, Frame, FrameKind, ProtocolError, dump, encode, load

WINDOW = 256 * 1024  # bytes that a new stream may send before it needs credit
BULK_WINDOW = 4 << 20
MAX_MESSAGE = 8 << 20
_MAX_UNCOUNTED_BYTES = 32 << 20  # senders wait past this; at twice as much the peer counts as broken
_ACK_FRAMES, _ACK_BYTES = 64, 1 << 20
_FRAME_COST = 64  # what Python spends on keeping a frame, so that tiny frames are bounded too
_U32 = struct.Struct("<I")

log = logging.getLogger(__name__)


class CallError(Exception):
    """A call failed. `kind` names a class in `torpor.errors`, which the daemon raises in its place."""

    def __init__(self, code: str, message: str, kind: str = "InvalidError") -> None:
        super().__init__(message)
        self.code, self.message, self.kind = code, message, kind


def reset_error(message: str = "the call was cut off") -> CallError:
    return CallError("stream_reset", message, "UnavailableError")


def message(value: dict[str, Any]) -> bytes:
    """Encode a JSON object with a length prefix."""
    payload = dump(value)
    return _U32.pack(len(payload)) + payload


Handler = Callable[["Stream"], Awaitable[dict[str, Any] | None]]


class Stream:
    """One call. As a context manager it is reset on exit unless it has ended already."""

    def __init__(self, session: Session, number: int, method: str, params: dict[str, Any]) -> None:
        self.method, self.params, self.number = method, params, number
        self._session = session
        self._chunks: deque[bytes | bytearray] = deque()
        self._credit = self._granted = self._window = WINDOW
        self._consumed = 0
        self._ended_here = self._ended_there = False
        self._outcome: dict[str, Any] | Exception | None = None
        self._changed = asyncio.Event()
        self._sending = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.receive():
            yield data

    @property
    def closed(self) -> bool:
        return self._outcome is not None

    @property
    def peer_ended(self) -> bool:
        return self._ended_there

    def widen(self, window: int = BULK_WINDOW) -> None:
        """Let the peer run further ahead, for bulk data towards this side."""
        if window > self._window:
            extra, self._window = window - self._window, window
            self._grant(extra)

    async def send(self, data: bytes | bytearray | memoryview) -> None:
        """Send bytes, waiting for credit. Raises the peer's error if it has closed the stream."""
        view = memoryview(data)
        async with self._sending:
            while view:
                if self._outcome is not None or self._ended_here:
                    raise self._outcome if isinstance(self._outcome, Exception) else self._closed_error()
                if not self._credit or self._session.congested:
                    await self._change()
                    continue
                count = min(len(view), self._credit, MAX_PAYLOAD)
                self._credit -= count
                self._session.emit(FrameKind.DATA, self.number, view[:count])
                view = view[count:]

    def end(self) -> None:
        """Send no more. The other direction stays open."""
        if self._outcome is None and not self._ended_here:
            self._ended_here = True
            self._session.emit(FrameKind.END, self.number)

    async def receive(self, limit: int = MAX_PAYLOAD) -> bytes:
        """The next bytes, or b"" at the end. An error is raised after the bytes that came before it."""
        while not self._chunks:
            if self._ended_there or isinstance(self._outcome, dict):
                return b""
            if isinstance(self._outcome, Exception):
                raise self._outcome
            await self._change()
        data = self._chunks.popleft()
        if len(data) > limit:
            self._chunks.appendleft(data[limit:])
            data = data[:limit]
        self._consumed += len(data)
        if self._consumed >= self._window // 4:
            consumed, self._consumed = self._consumed, 0
            self._grant(consumed)
        return bytes(data)

    async def receive_exactly(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(await self.receive(count))
            if not parts[-1]:
                raise reset_error("the stream ended inside a message")
            count -= len(parts[-1])
        return b"".join(parts)

    async def send_message(self, value: dict[str, Any]) -> None:
        """Send a JSON message. Messages and raw bytes may alternate."""
        await self.send(message(value))

    async def receive_message(self, limit: int = MAX_MESSAGE) -> dict[str, Any] | None:
        """The next message, or None at the end."""
        first = await self.receive(_U32.size)
        if not first:
            return None
        (length,) = _U32.unpack(first + await self.receive_exactly(_U32.size - len(first)))
        try:
            if length > limit:
                raise ProtocolError(f"a message of {length} bytes")
            return load(await self.receive_exactly(length))
        except ProtocolError as error:
            raise self._session.translate(CallError("protocol_error", str(error), "TorporError")) from error

    async def result(self) -> dict[str, Any]:
        while self._outcome is None:
            await self._change()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def reset(self, error: CallError | None = None) -> None:
        """Give up on the call. The peer's handler is cancelled."""
        self._close(error or reset_error())

    def _closed_error(self) -> Exception:
        return self._session.translate(CallError("stream_closed", "the call has ended", "ConflictError"))

    def _close(self, outcome: dict[str, Any] | CallError) -> None:
        if self._outcome is not None:
            return
        if isinstance(outcome, CallError):
            error = {"code": outcome.code, "message": outcome.message[:4000], "kind": outcome.kind}
            payload = dump({"error": error})
        elif len(payload := dump({"result": outcome})) > MAX_PAYLOAD:
            return self._close(CallError("reply_too_large", "the reply is over 256 KiB", "LimitError"))
        self._session.emit(FrameKind.CLOSE, self.number, payload)
        self._settle(outcome)

    def _settle(self, outcome: dict[str, Any] | CallError) -> None:
        self._outcome = self._session.translate(outcome) if isinstance(outcome, CallError) else outcome
        self._session.streams.pop(self.number, None)
        self._changed.set()
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()

    def _grant(self, count: int) -> None:
        if self._outcome is None and not self._ended_there:
            self._granted += count
            self._session.emit(FrameKind.CREDIT, self.number, _U32.pack(count))

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _accept(self, kind: FrameKind, payload: bytes) -> None:
        if kind is FrameKind.DATA:
            self._granted -= len(payload)
            if self._granted < 0 or self._ended_there or not payload:
                raise ProtocolError("data without credit")
            if len(payload) >= 1024:
                self._chunks.append(payload)
            elif self._chunks and isinstance(last := self._chunks[-1], bytearray) and len(last) < 65536:
                last += payload  # so that a flood of tiny frames costs no more memory than its bytes
            else:
                self._chunks.append(bytearray(payload))
        elif kind is FrameKind.END:
            self._ended_there = True
        elif kind is FrameKind.CREDIT and len(payload) == _U32.size:
            self._credit = min(self._credit + _U32.unpack(payload)[0], 1 << 30)
        elif kind is FrameKind.CLOSE:
            self._settle(_outcome(load(payload)))
        else:
            raise ProtocolError(f"a malformed {kind.name} frame")
        self._changed.set()


def _outcome(body: dict[str, Any]) -> dict[str, Any] | CallError:
    result, error = body.get("result"), body.get("error")
    if isinstance(error, dict):
        return CallError(*(str(error.get(field))[:4000] for field in ("code", "message", "kind")))
    if not isinstance(result, dict):
        raise ProtocolError("a call ended with neither result nor error")
    return result


class Session:
    """One end of the channel. It does no I/O: frames come in by `accept` and go out by `write`."""

    def __init__(
        self,
        handler: Handler,
        *,
        is_host: bool,
        max_incoming: int,
        translate: Callable[[CallError], Exception] = lambda error: error,
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.received = 0
        self.translate = translate
        self._handler, self._max_incoming = handler, max_incoming
        self._next = 1 if is_host else 2  # the host's streams are odd
        self._write: Callable[[bytes], None] | None = None
        self._uncounted: deque[bytes] = deque()
        self._uncounted_bytes = self._counted = 0
        self._owed_frames = self._owed_bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._over: CallError | None = None

    @property
    def congested(self) -> bool:
        return self._uncounted_bytes > _MAX_UNCOUNTED_BYTES

    @property
    def counted(self) -> int:
        """How many of this side's frames the peer has counted."""
        return self._counted

    @property
    def uncounted(self) -> Sequence[bytes]:
        """The frames after those."""
        return self._uncounted

    def open(self, method: str, params: dict[str, Any] | None = None) -> Stream:
        payload = dump({"method": method, "params": params or {}})
        if self._over is not None:
            raise self.translate(self._over)
        if len(payload) > MAX_PAYLOAD:
            raise self.translate(CallError("call_too_large", "the arguments are over 256 KiB", "LimitError"))
        stream = self.streams[self._next] = Stream(self, self._next, method, params or {})
        self._next = (self._next + 2) & 0xFFFFFFFF
        self.emit(FrameKind.OPEN, stream.number, payload)
        return stream

    async def call(self, method: str, params: dict[str, Any] | None = None) -> dict[str, Any]:
        with self.open(method, params) as stream:
            return await stream.result()

    def can_continue(self, peer_received: int) -> bool:
        return 0 <= peer_received - self._counted <= len(self._uncounted)

    def connect(self, write: Callable[[bytes], None], peer_received: int = 0) -> None:
        """Continue over a new pipe, first resending what the peer never got."""
        self._forget(peer_received)
        self._write = write
        for frame in self._uncounted:
            write(frame)

    def disconnect(self) -> None:
        """Stop writing to the pipe. Streams stay open, and what they send waits for `connect`."""
        self._write = None

    def close(self, error: CallError) -> None:
        self._over, self._write = error, None
        self._uncounted.clear()
        for stream in list(self.streams.values()):
            stream._settle(error)

    def emit(self, kind: FrameKind, number: int, payload: bytes | memoryview = b"") -> None:
        frame = encode(kind, number, self.received, payload)
        self._owed_frames = self._owed_bytes = 0
        self._uncounted.append(frame)
        self._uncounted_bytes += len(frame) + _FRAME_COST
        if self._write is not None:
            self._write(frame)

    def accept(self, frame: Frame) -> None:
        behind = (frame.received - self._counted) & 0xFFFFFFFF
        if behind <= len(self._uncounted):  # a frame that is sent again carries an old count
            self._forget(self._counted + behind)
        if self._uncounted_bytes > 2 * _MAX_UNCOUNTED_BYTES:
            raise ProtocolError("the peer sends but does not read")
        self.received += 1
        self._owed_frames += 1
        self._owed_bytes += len(frame.payload)
        if frame.kind is FrameKind.OPEN:
            self._opened(frame)
        elif frame.kind is FrameKind.HELLO:
            raise ProtocolError("a handshake that nobody asked for")
        elif frame.kind is not FrameKind.ACK and (stream := self.streams.get(frame.stream)):
            stream._accept(frame.kind, frame.payload)
        if self._owed_frames >= _ACK_FRAMES or self._owed_bytes >= _ACK_BYTES:
            self.emit(FrameKind.ACK, 0)

    def _forget(self, peer_received: int) -> None:
        was_congested = self.congested
        while self._counted < peer_received:
            self._uncounted_bytes -= len(self._uncounted.popleft()) + _FRAME_COST
            self._counted += 1
        if was_congested and not self.congested:
            for stream in self.streams.values():
                stream._changed.set()

    def _opened(self, frame: Frame) -> None:
        body = load(frame.payload)
        method, params = body.get("method"), body.get("params")
        if frame.stream % 2 == self._next % 2 or frame.stream in self.streams:
            raise ProtocolError("a stream number that is not the peer's to use")
        if not isinstance(method, str) or not isinstance(params, dict):
            raise ProtocolError("a call without method or params")
        stream = self.streams[frame.stream] = Stream(self, frame.stream, method, params)
        if len(self._tasks) >= self._max_incoming:
            message = f"more than {self._max_incoming} calls and connections are open at once"
            return stream._close(CallError("too_many_streams", message, "UnavailableError"))
        stream._task = asyncio.get_running_loop().create_task(self._serve(stream))
        self._tasks.add(stream._task)
        stream._task.add_done_callback(self._tasks.discard)

    async def _serve(self, stream: Stream) -> None:
        try:
            stream._close(await self._handler(stream) or {})
        except CallError as error:
            stream._close(error)
        except Exception as error:
            log.exception("%.80r failed", stream.method)
            stream._close(CallError("internal", f"{stream.method[:80]} failed: {error!r}", "TorporError"))
        finally:
            stream.reset()

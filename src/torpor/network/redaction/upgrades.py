"""What a server sends after a 101: WebSocket messages, or the bytes of some other protocol."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence

from websockets.frames import Frame, Opcode

from torpor.network.messages import Headers, tokens, without
from torpor.network.pipes import Pipe
from torpor.network.redaction.patterns import Pattern, unreadable
from torpor.network.redaction.redactor import Redactor, redacted

_FRAGMENT = 1 << 20  # a longer frame is passed on as several
_OPAQUE = (b"h2", b"http/", b"tls/")  # they would carry the reply itself, compressed or encrypted


def offering_readable(headers: Headers) -> Headers:
    """A request's headers, offering no WebSocket compression and no HTTP/2. A server then does without."""
    if any(each.startswith(_OPAQUE) for each in tokens(headers, b"upgrade")):
        headers = without(headers, b"upgrade", b"connection", b"http2-settings")
    return without(headers, b"sec-websocket-extensions")


class RedactedPipe:
    """The server's end of an upgraded connection, for `relay`. Cancelling `receive` ends it."""

    def __init__(self, pipe: Pipe, headers: Headers, patterns: Sequence[Pattern]) -> None:
        """`headers` are those of the 101."""
        protocols = tokens(headers, b"upgrade")
        if tokens(headers, b"sec-websocket-extensions") or any(
            each.startswith(_OPAQUE) for each in protocols
        ):
            raise unreadable("the server switched to a protocol or an extension that was not offered")
        self.send, self.end = pipe.send, pipe.end
        if b"websocket" in protocols:
            self._pieces = _frames(pipe, patterns)
        else:
            self._pieces = redacted(pipe.receive, Redactor(patterns, same_length=True))

    async def receive(self) -> bytes:
        return await anext(self._pieces, b"")


async def _frames(pipe: Pipe, patterns: Sequence[Pattern]) -> AsyncIterator[bytes]:
    """Redact WebSocket frames. They are parsed here, as `websockets` buffers a whole frame of any size."""
    message, buffer = Redactor(patterns), bytearray()

    async def take(count: int) -> bytes:
        while len(buffer) < count:
            if not (data := await pipe.receive()):
                raise EOFError
            buffer.extend(data)
        data = bytes(buffer[:count])
        del buffer[:count]
        return data

    try:
        while True:
            await asyncio.sleep(0)  # one read may hold thousands of frames
            first, size = await take(2)
            final, opcode = bool(first & 0x80), first & 0x7F
            is_control = opcode >= Opcode.CLOSE
            if (
                opcode not in list(Opcode)
                or size > (125 if is_control else 127)
                or (is_control and not final)
            ):
                raise unreadable("a WebSocket frame is compressed, masked or malformed")
            if size > 125:
                size = int.from_bytes(await take(2 if size == 126 else 8))
            while True:
                payload = await take(min(size, _FRAGMENT))
                size -= len(payload)
                last = final and not size
                if is_control:  # it may come between a message's fragments, and must stay short
                    payload = Redactor(patterns, same_length=True).finish(payload)
                else:
                    payload = message.finish(payload) if last else message.feed(payload)
                yield Frame(Opcode(opcode), payload, last).serialize(mask=False)
                opcode = Opcode.CONT
                if not size:
                    break
    except EOFError:
        return

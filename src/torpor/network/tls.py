"""TLS over any pipe, and the name that a client's first bytes ask for."""

from __future__ import annotations

import asyncio
import contextlib
import ssl

from torpor.network.pipes import CHUNK, Pipe, Rewindable

HANDSHAKE = b"\x16\x03"
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a fatal alert, which needs no handshake
_MAX_HELLO = 64 * 1024


class TlsPipe:
    def __init__(self, pipe: Pipe, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With a `server_name` this is the client's end, and without one the server's."""
        self._pipe = pipe
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._sending = asyncio.Lock()

    async def handshake(self) -> TlsPipe:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError("the peer hung up during the TLS handshake") from None
            else:
                await self._flush()
                return self

    async def receive(self) -> bytes:
        while True:
            parts = []
            try:
                while part := self._tls.read(CHUNK):
                    parts.append(part)
            except ssl.SSLZeroReturnError:
                pass
            except ssl.SSLWantReadError:
                # Many peers hang up without close_notify. HTTP's own framing shows whether a body is whole.
                if not parts and await self._fill():
                    continue
            return b"".join(parts)

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    def end(self) -> None:
        self._pipe.end()

    async def finish(self) -> None:
        """Send close_notify, without which some clients take the end of a body for an attack."""
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _fill(self) -> bool:
        data = await self._pipe.receive()
        self._incoming.write(data)
        return bool(data)

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._outgoing.read():
                await self._pipe.send(data)


async def peek_server_name(pipe: Rewindable) -> str | None:
    """The name in the ClientHello that the pipe begins with, however that is cut into records and reads."""
    seen, hello, offset = bytearray(), bytearray(), 0
    while len(hello) < 4 + int.from_bytes(hello[1:4]):
        end = offset + 5 + int.from_bytes(seen[offset + 3 : offset + 5])
        if end > _MAX_HELLO:
            raise ConnectionAbortedError("the TLS ClientHello is over 64 KiB")
        if len(seen) >= end:
            hello += seen[offset + 5 : end]
            offset = end
        elif data := await pipe.receive():
            seen += data
        else:
            break
    pipe.unread(bytes(seen))
    return _server_name(bytes(hello))


def _server_name(hello: bytes) -> str | None:
    offset = 4 + 2 + 32  # header, version and random
    for width in (1, 2, 1):  # session id, cipher suites and compression methods
        offset += width + int.from_bytes(hello[offset : offset + width])
    offset += 2
    while offset + 4 <= len(hello):
        kind, size = (
            int.from_bytes(hello[offset : offset + 2]),
            int.from_bytes(hello[offset + 2 : offset + 4]),
        )
        if kind == 0:
            return hello[offset + 9 : offset + 4 + size].decode("latin-1")
        offset += 4 + size
    return None

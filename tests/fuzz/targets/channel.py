"""What a guest sends over its channel."""

import asyncio
import contextlib

from fuzz.targets import target

from torpor.guest import frames, streams
from torpor.guest.frames import Decoder, FrameKind, ProtocolError, dump, encode

CONVERSATION = b"".join(
    [
        encode(FrameKind.OPEN, 2, 0, dump({"method": "read", "params": {"a": 1}})),
        encode(FrameKind.DATA, 2, 1, b'\x07\0\0\0{"a":1}'),
        encode(FrameKind.CREDIT, 1, 1, b"\x10\0\0\0"),
        bytes(5),
        encode(FrameKind.END, 2, 1),
        encode(FrameKind.ACK, 0, 2),
        encode(FrameKind.CLOSE, 1, 2, dump({"result": {}})),
        encode(FrameKind.CLOSE, 3, 2, dump({"error": {"code": "c", "message": "m", "kind": "k"}})),
    ]
)


def _decoded(data, step):
    decoder, found = Decoder(), []
    try:
        for start in range(0, len(data), step):
            found += decoder.feed(data[start : start + step])
    except ProtocolError:
        found.append("broken")
    return found


@target(CONVERSATION, refusal=ProtocolError)
async def channel_frames(data):
    assert _decoded(data, len(data) + 1) == _decoded(data, 7)
    crashes = []

    async def serve(stream):
        try:
            while await stream.receive_message(limit=1000) is not None:
                await stream.send(b"more")
        except streams.CallError:
            raise
        except Exception as error:
            crashes.append(error)

    session, sent = streams.Session(serve, is_host=True, max_incoming=4), []
    session.connect(sent.append)
    session.open("one"), session.open("another")
    try:
        for frame in Decoder().feed(data):
            session.accept(frame)
            await asyncio.sleep(0)
    finally:
        session.close(streams.reset_error())
        await asyncio.sleep(0)
        assert not crashes
        assert "broken" not in _decoded(b"".join(sent), 1 << 20)


@target(b'{"method":"ask","params":{"expires_in":1.5,"guard":["a"],"key":null}}', refusal=ProtocolError)
def channel_messages(data):
    """What is taken in must be fit to send on, to a client or to the records."""
    message = frames.load(data)
    with contextlib.suppress(RecursionError):
        try:
            assert frames.load(dump(message)) == message
        except ProtocolError as error:
            assert isinstance(error.__cause__, RecursionError), error.__cause__

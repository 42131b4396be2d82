"""The channel on its own, over real pipes, against the agent's own code and against garbage."""

import asyncio
import contextlib
import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torpor import TorporError
from torpor.channel import MAX_GUEST_CALLS, Channel
from torpor.guest import frames
from torpor.guest.agent import Agent
from torpor.guest.frames import Decoder, Frame, FrameKind, ProtocolError
from torpor.guest.host_pipe import HostPipe
from torpor.guest.streams import WINDOW

U32 = st.integers(0, 2**32 - 1)
FRAMES = st.builds(Frame, st.sampled_from(FrameKind), U32, U32, st.binary(max_size=200))
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.dictionaries(
        st.sampled_from(["method", "params", "result", "error", "code", "kind"]), inner
    ),
    max_leaves=5,
)
PLAUSIBLE = st.builds(
    frames.encode,
    st.sampled_from(FrameKind),
    st.integers(0, 4),
    st.integers(0, 3) | U32,
    st.binary(max_size=8) | JSON.map(frames.dump),
)


@given(st.lists(FRAMES, max_size=8), st.lists(st.integers(0, 2000), max_size=8))
def test_frames_come_out_whole_however_the_bytes_are_cut(sent, cuts):
    data, decoder = b"".join(frames.encode(*frame) for frame in sent), Decoder()
    edges = [0, *sorted(cuts), len(data)]
    assert [
        frame for start, end in itertools.pairwise(edges) for frame in decoder.feed(data[start:end])
    ] == sent


@given(FRAMES, FRAMES, st.data())
def test_filler_drops_a_frame_that_was_cut_anywhere(cut, following, data):
    encoded, decoder = frames.encode(*cut), Decoder()
    head = encoded[: data.draw(st.integers(0, len(encoded) - 1))]
    assert list(decoder.feed(head + frames.FILLER + frames.encode(*following))) == [following]


@given(st.lists(st.binary(max_size=64), max_size=8))
def test_garbage_gives_bounded_frames_or_a_protocol_error(pieces):
    decoder = Decoder()
    with contextlib.suppress(ProtocolError):
        for piece in pieces:
            assert all(len(frame.payload) <= frames.MAX_PAYLOAD for frame in decoder.feed(piece))


def test_an_oversized_frame_is_refused_by_its_header():
    with pytest.raises(ProtocolError):
        list(Decoder().feed(frames.encode(FrameKind.DATA, 1, 0, bytes(frames.MAX_PAYLOAD + 1))[:13]))


class Pair:
    def __init__(self):
        self.agent, self.broken, self.descriptors, self.link = Agent(), [], [], None
        self.channel = Channel("sb1", self.serve, self.broken.append)

        @self.agent.method("echo")
        async def echo(stream):
            async for data in stream:
                await stream.send(data)
            return stream.params

        @self.agent.method("stall")
        async def stall(stream):
            await asyncio.Event().wait()

    async def serve(self, stream):
        await asyncio.Event().wait()

    async def connect(self):
        """New pipes, as after a restore. Whatever was in the old ones is lost."""
        down, up = os.pipe2(os.O_NONBLOCK), os.pipe2(os.O_NONBLOCK)
        self.descriptors += [*down, *up]
        if self.link is None:
            self.link = HostPipe(self.agent, down[0], up[1])
        else:
            self.link.pipe.close()
            self.link.pipe = type(self.link.pipe)(down[0], up[1], self.link._received)
        self.channel.attach(up[0], down[1])
        await self.channel.greet({"id": "sb1"})

    async def __aenter__(self):
        await self.connect()
        return self

    async def __aexit__(self, *_):
        self.channel.close(TorporError("the test is over"))
        self.link.pipe.close()
        for descriptor in self.descriptors:
            os.close(descriptor)


async def echoed(channel, data):
    with channel.open("echo") as stream:

        async def send():
            await stream.send(data)
            stream.end()

        async def receive():
            return b"".join([piece async for piece in stream])

        return (await asyncio.gather(send(), receive()))[1]


async def test_a_stalled_stream_holds_up_no_other():
    async with Pair() as pair:
        stalled = asyncio.ensure_future(pair.channel.open("stall").send(bytes(2 * WINDOW)))
        blobs = [os.urandom(3 * WINDOW) for _ in range(4)]
        assert await asyncio.gather(*(echoed(pair.channel, blob) for blob in blobs)) == blobs
        assert not stalled.done()
        stalled.cancel()


@settings(max_examples=20)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4))
def test_streams_go_on_over_new_pipes_with_no_byte_lost_or_repeated(delays):
    async def run():
        async with Pair() as pair:
            blob = os.urandom(2 << 20)
            work = asyncio.ensure_future(echoed(pair.channel, blob))
            for delay in delays:
                for _ in range(delay):
                    await asyncio.sleep(0)
                await pair.connect()
            assert await asyncio.wait_for(work, 60) == blob

    asyncio.run(run())


@given(st.lists(PLAUSIBLE | st.binary(max_size=30), min_size=1, max_size=8))
def test_a_hostile_guest_can_only_break_its_own_channel(pieces):
    async def run():
        crashes = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
        async with Pair() as pair:
            call = asyncio.ensure_future(pair.channel.call("stall"))
            await asyncio.sleep(0)
            pair.link.pipe.write(b"".join(pieces))
            for _ in range(10):
                await asyncio.sleep(0)
            assert pair.channel.connected != bool(pair.broken)
        (outcome,) = await asyncio.gather(call, return_exceptions=True)
        assert isinstance(outcome, dict | TorporError)
        assert crashes == []

    asyncio.run(run())


async def test_a_guest_cannot_open_calls_without_end():
    async with Pair() as pair:
        streams = [pair.agent.open("anything") for _ in range(MAX_GUEST_CALLS + 1)]
        with pytest.raises(Exception, match="open at once"):
            await streams[-1].result()
        assert await echoed(pair.channel, b"still here") == b"still here"

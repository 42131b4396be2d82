"""A server that repeats a secret, through the proxy, with no sandbox."""

import asyncio
import base64
import gzip
import random
import zlib

import httpx
import pytest
from egress.rig import VALUE
from egress.servers import PAUSE
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from torpor.network.redaction import redactor, responses

SECRET = VALUE.encode()
FITTED = b"held".ljust(len(SECRET), b"_")
NOISE = random.Random(0).randbytes(2 * responses.WHOLE_BYTES)


@pytest.fixture(autouse=True)
def secret(rig, monkeypatch):
    rig.add_secret()
    monkeypatch.setattr(responses, "WHOLE_SECONDS", 30)


def head(*lines, status=b"200 OK"):
    return b"\r\n".join([b"HTTP/1.1 " + status, *lines, b"", b""])


def sized(body, *lines, **more):
    return [head(b"Content-Length: %d" % len(body), *lines, **more), body]


def chunks(*pieces):
    return [each if each is PAUSE else b"%x\r\n%s\r\n" % (len(each), each) for each in pieces]


def chunked(pieces, *lines):
    return [head(b"Transfer-Encoding: chunked", *lines), *chunks(*pieces), b"0\r\n\r\n"]


def bytewise(data):
    return [bytes([byte]) for byte in data]


async def test_a_short_body_gets_the_placeholder_and_its_new_length(rig, web):
    async with rig.client() as client:
        for _ in range(2):
            response = await client.get(web.url("/echo"))
            assert (response.text, response.headers["Content-Length"]) == ("bad token: Bearer held\n", "23")
    assert len({seen.client_port for seen in web.seen}) == 1


@pytest.mark.parametrize("login", ["me:held", "you:held", "them:held", "held:"])
async def test_the_basic_form_is_replaced_whatever_user_the_guest_names(rig, web, login):
    basic = f"Basic {base64.b64encode(login.encode()).decode()}"
    response = await rig.get(web.url("/echo"), headers={"Authorization": basic})
    sent = web.seen[0].headers["Authorization"]
    assert SECRET in base64.b64decode(sent[6:])
    assert "held" in response.text and not any(sent[at : at + 8] in response.text for at in range(7, 35))


@pytest.mark.parametrize("framing", ["sized", "chunked", "closed"])
@pytest.mark.parametrize(
    ("coding", "window"), [(b"identity", None), (b"GZip", 31), (b"deflate", 15), (b"deflate", -15)]
)
async def test_every_framing_and_coding(rig, web, framing, coding, window):
    body, line = b"<%s>" % SECRET, b"Content-Encoding: " + coding
    body = zlib.compress(body, wbits=window) if window else body
    web.script = {
        "sized": sized(body, line),
        "chunked": chunked(bytewise(body), line),
        "closed": [head(line), *bytewise(body)],
    }[framing]
    assert (await rig.get(web.url("/script"))).content == b"<held>"


async def test_a_long_body_a_range_and_a_slow_body_keep_their_length(rig, web, monkeypatch):
    web.script = sized(NOISE + SECRET + NOISE)
    response = await rig.get(web.url("/script"))
    assert response.content == NOISE + FITTED + NOISE
    assert int(response.headers["Content-Length"]) == len(response.content)
    web.script = sized(SECRET, b"Content-Range: bytes 5-27/99", status=b"206 Partial")
    assert (await rig.get(web.url("/script"))).content == FITTED
    monkeypatch.setattr(responses, "WHOLE_SECONDS", 0.05)
    web.script = [sized(b"so far" + SECRET)[0], b"so far" + SECRET[:9], PAUSE, SECRET[9:]]
    async with rig.client() as client, client.stream("GET", web.url("/script")) as response:
        await arrives(pieces := response.aiter_bytes(), b"so far")
        web.proceed.release()
        await arrives(pieces, FITTED)


async def arrives(pieces, expected):
    got = b""
    while len(got) < len(expected):
        got += await anext(pieces)
    assert got == expected


@pytest.mark.parametrize("packed", [False, True])
async def test_events_are_replaced_and_arrive_as_they_are_sent(rig, web, packed):
    packer = zlib.compressobj(wbits=31)
    sent = [b"data: %s\n\n" % SECRET, b"data: " + SECRET[:9], SECRET[9:] + b"\n\n"]
    if packed:
        sent = [packer.compress(each) + packer.flush(zlib.Z_SYNC_FLUSH) for each in sent]
        sent[-1] += packer.flush()
    web.script = chunked([sent[0], PAUSE, sent[1], PAUSE, sent[2]], *[b"Content-Encoding: gzip"] * packed)
    async with rig.client() as client, client.stream("GET", web.url("/script")) as response:
        pieces = response.aiter_bytes()
        for expected in (b"data: held\n\n", b"data: ", b"held\n\n"):
            await arrives(pieces, expected)
            web.proceed.release()


async def test_the_status_line_headers_and_trailers(rig, web):
    first = head(b"Transfer-Encoding: chunked", SECRET + b": 1", b"A: " + SECRET, status=b"401 " + SECRET)
    web.script = [head(b"Link: " + SECRET, status=b"103 Hints"), first, b"0\r\nB: %s\r\n\r\n" % SECRET]
    request = f"GET {web.url('/script', scheme='http')} HTTP/1.1\r\nHost: api.test\r\n\r\n"
    expected = head(b"A: held", b"Transfer-Encoding: chunked", status=b"401 held") + b"0\r\nB: held\r\n\r\n"
    assert await rig.raw(request.encode()) == expected


@pytest.mark.parametrize(
    ("headers", "asked"),
    [
        ({"Accept-Encoding": "br, GZIP;q=0.5, zstd, *"}, "gzip;q=0.5"),
        ({"Accept-Encoding": "br"}, "identity"),
        ({"Accept-Encoding": "gzip", "Range": "bytes=9-"}, "identity"),
        ({"Accept-Encoding": "gzip", "Connection": "Upgrade", "Upgrade": "h2c"}, "gzip"),
    ],
)
async def test_only_what_can_be_read_is_asked_for(rig, web, headers, asked):
    await rig.get(web.url(), headers=headers)
    assert (web.seen[0].headers["Accept-Encoding"], web.seen[0].headers["Upgrade"]) == (asked, None)


@pytest.mark.parametrize(
    "script",
    [
        sized(b"anything", b"Content-Encoding: br"),
        sized(gzip.compress(gzip.compress(SECRET)), b"Content-Encoding: gzip", b"Content-Encoding: gzip"),
        sized(gzip.compress(SECRET[:-1])[:-8], b"Content-Encoding: gzip"),
        sized(gzip.compress(b"clean") + b"\xff" + SECRET, b"Content-Encoding: gzip"),
    ],
)
async def test_what_cannot_be_read_does_not_pass(rig, web, script):
    web.script = script
    response = await rig.get(web.url("/script"))
    assert (response.status_code, response.headers["Torpor-Error"]) == (502, "upstream_unreadable")


async def test_a_stored_compressed_file_keeps_its_bytes_unless_it_holds_the_value(rig, web):
    got = bytearray()

    async def download(packed):
        web.script = sized(packed, b"Content-Encoding: gzip")
        got.clear()
        async with rig.client() as client, client.stream("GET", web.url("/script")) as response:
            async for data in response.aiter_raw():
                got.extend(data)
        return got

    assert await download(packed := gzip.compress(NOISE, 0)) == packed
    with pytest.raises(httpx.TransportError):
        await download(gzip.compress(NOISE + SECRET + NOISE, 0))
    assert got and SECRET[:6] not in got
    named = b"\x1f\x8b\x08\x08" + bytes(6) + SECRET + b"\0" + gzip.compress(b"clean")[10:]
    assert SECRET not in await download(named) and gzip.decompress(got) == b"clean"


async def test_websocket_messages(rig):
    async def talk(socket):
        token = socket.request.headers["Authorization"]
        await socket.send(token)
        await socket.send(list(token))  # a fragment for each letter
        await socket.send(NOISE[: (1 << 20) - 9] + SECRET + NOISE)
        await socket.send(await socket.recv())
        await socket.close(4000, token)

    async with serve(talk, "127.0.0.1", 0) as server:
        url = f"ws://api.test:{server.sockets[0].getsockname()[1]}"
        async with (
            asyncio.timeout(60),
            connect(url, proxy=f"http://127.0.0.1:{rig.port}", max_size=None) as ws,
        ):
            assert [await ws.recv(), await ws.recv()] == ["Bearer held"] * 2
            assert await ws.recv() == NOISE[: (1 << 20) - 9] + b"held" + NOISE
            await ws.send(VALUE[:9])
            assert await ws.recv() == VALUE[:9]
            with pytest.raises(ConnectionClosed) as closed:
                await ws.recv()
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4000, f"Bearer {FITTED.decode()}")


@pytest.mark.parametrize(
    ("protocol", "sent", "expected"),
    [(b"tcp", b"<%s>" % SECRET, b"<%s>" % FITTED), (b"websocket", b"\xc1\x03abc", None)],
)
async def test_other_upgrades_are_searched_and_compressed_frames_end_it(rig, web, protocol, sent, expected):
    switched = head(b"Connection: Upgrade", b"Upgrade: " + protocol, status=b"101 Yes")
    web.script = [switched, PAUSE, sent]
    reader, writer = await rig.tunnel(f"api.test:{web.port}")
    writer.write(b"GET /script HTTP/1.1\r\nHost: api.test\r\n" + switched.partition(b"\r\n")[2])
    assert await reader.readuntil(b"\r\n\r\n") == switched
    web.proceed.release()
    if expected:
        assert await reader.read() == expected
    else:
        with pytest.raises(ConnectionResetError):
            await reader.read(1)
    writer.close()


async def raw_body(rig, web, **options):
    async with rig.client() as client, client.stream("GET", web.url("/script"), **options) as response:
        return response.status_code, b"".join([data async for data in response.aiter_raw()])


@pytest.mark.parametrize("framing", ["sized", "chunked"])
async def test_a_value_is_replaced_wherever_its_host_falls_silent(rig, web, monkeypatch, framing):
    monkeypatch.setattr(responses, "WHOLE_SECONDS", 0.01)
    monkeypatch.setattr(redactor, "QUIET_SECONDS", 0.01)
    async with rig.client() as client:
        for at in range(1, len(SECRET)):
            pieces = [b"key=" + SECRET[:at], PAUSE, SECRET[at:]]
            web.script = chunked(pieces) if framing == "chunked" else [sized(b"key=" + SECRET)[0], *pieces]
            async with client.stream("GET", web.url("/script")) as response:
                await arrives(stream := response.aiter_bytes(), b"key=")  # only the silence lets it go
                web.proceed.release()
                await arrives(stream, b"held" if framing == "chunked" else FITTED)


async def test_a_compressed_file_keeps_its_bytes_in_ranges_in_chunks_and_with_padding(rig, web):
    packed, coding = gzip.compress(NOISE[:9000] * 3), b"Content-Encoding: gzip"
    for first, end in ((0, 4000), (4000, len(packed))):
        part = b"Content-Range: bytes %d-%d/%d" % (first, end - 1, len(packed))
        web.script = sized(packed[first:end], coding, part, status=b"206 Partial")
        assert await raw_body(rig, web) == (206, packed[first:end])
    web.script = chunked([packed[:4000], packed[4000:]], coding, b"Content-Type: application/x-gzip")
    assert await raw_body(rig, web) == (200, packed)
    web.script = sized(packed + bytes(512), coding)
    assert await raw_body(rig, web) == (200, packed + bytes(512))
    web.script = sized(b"as S3 stores it", b"Content-Encoding: aws-chunked")
    assert await raw_body(rig, web) == (200, b"as S3 stores it")


async def test_such_a_file_is_still_searched(rig, web):
    packed, coding = gzip.compress(b"key=" + SECRET), b"Content-Encoding: gzip"
    web.script = chunked([packed], coding, b"Content-Type: application/x-gzip")
    assert (await rig.get(web.url("/script"))).content == b"key=held"
    web.script = sized(packed[:-4], coding, b"Content-Range: bytes 0-42/47", status=b"206 Partial")
    with pytest.raises(httpx.TransportError):
        await raw_body(rig, web)


@pytest.mark.parametrize(
    ("value", "status", "expected"),
    [
        ("hunter2", b"200 OK", '{"key": "held", "other": "xhunter2 hunter23"}'),
        ("admin", b"401 No", '{"key": "held", "other": "xadmin admin3"}'),
        ("admin", b"200 OK", '{"key": "admin", "other": "xadmin admin3"}'),  # it may well be data
    ],
)
async def test_a_short_value_is_replaced_as_a_word(rig, web, value, status, expected):
    rig.secrets.clear()
    rig.add_secret(value, header="X-Api-Key")
    web.script = sized(f'{{"key": "{value}", "other": "x{value} {value}3"}}'.encode(), status=status)
    assert (await rig.get(web.url("/script"))).text == expected


@pytest.mark.parametrize("login", [b"me:held", b"held:xyz", b"me" * 500 + b":held", None])
async def test_a_short_value_is_replaced_in_whatever_header_the_guest_has_it_sent(rig, web, login):
    rig.secrets.clear()
    rig.add_secret("admin")
    written = b"Basic " + base64.b64encode(login) if login else b"token held"
    response = await rig.get(web.url("/echo"), headers={"Authorization": written})
    assert (
        response.text.endswith(" held\n") and web.seen[0].headers["Authorization"][-5:] not in response.text
    )

"""Rules, limits and hooks, through the proxy and the gateway's path, with no sandbox."""

import asyncio
import ssl

import httpx
import pytest
from egress.rig import Rig, until
from egress.servers import WEB_CA, dead_port, trusting

from torpor.errors import ForbiddenError, InvalidError
from torpor.network import http_server
from torpor.network.flows import FlowObserver
from torpor.network.host_proxy import HostProxy
from torpor.network.messages import Request, Response, read
from torpor.network.rules import Policy, Target, parse_rules


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_allowed_host_is_reached_on_one_connection(rig, web, scheme):
    async with rig.client(WEB_CA) as client:
        for _ in range(3):
            assert (await client.get(web.url("/?a=%2f&b", scheme=scheme))).text == "hello"
    assert [seen.path for seen in web.seen] == ["/?a=%2f&b"] * 3
    assert len({seen.client_port for seen in web.seen}) == 1


async def test_a_denial_names_the_host_and_looks_nothing_up(rig, web):
    with pytest.raises(httpx.ProxyError, match=rf"403 Torpor: unlisted\.test:{web.port} is refused"):
        await rig.get(web.url(host="unlisted.test"))
    response = await rig.get(web.url(host="unlisted.test", scheme="http"))
    assert (response.status_code, response.headers["Torpor-Error"]) == (403, "egress_denied")
    assert "unlisted.test" in response.text
    assert rig.denied == [f"unlisted.test:{web.port}"] * 2
    assert rig.looked_up == web.seen == []


@pytest.mark.parametrize("rules", [None, ["api.test"], ["*", "0.0.0.0/0"], ["api.test", "127.0.0.1:1"]])
async def test_a_name_does_not_open_the_private_address_behind_it(rig, web, rules):
    await rig.outbound.apply(Policy(rules and parse_rules(rules)))
    response = await rig.get(web.url(scheme="http"))
    assert response.status_code == 403
    assert "127.0.0.1 is a private or local address" in response.text
    assert web.seen == []


async def test_only_the_permitted_addresses_of_a_name_are_routed(rig):
    rig.names["api.test"] = ["127.0.0.2", "127.0.0.1"]
    async with rig.outbound.flow(proxied=True) as flow:
        route = await rig.outbound.route(flow, Target("api.test", 443))
    assert list(map(str, route.addresses)) == ["127.0.0.1"]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_no_rule_opens_the_daemon(rig, web, scheme):
    rig.daemon_ports.add(web.port)
    line = f"GET http://api.test:{web.port}/" if scheme == "http" else f"CONNECT api.test:{web.port}"
    assert b"403" in await rig.raw(f"{line} HTTP/1.1\r\nHost: api.test\r\n\r\n".encode())
    assert rig.denied == [f"api.test:{web.port}"]


async def test_a_mirror_is_exempt_from_the_ban_but_not_from_the_rules(web):
    async with Rig(HostProxy(mirrors=frozenset({Target("api.test", web.port)}))) as rig:
        await rig.outbound.apply(Policy())
        assert (await rig.get(web.url())).text == "hello"
        assert (await rig.get(web.url(host="other.test", scheme="http"))).status_code == 403
        assert (await rig.get(web.url(scheme="http"), headers={"Host": "other.test"})).status_code == 403
        await rig.allow("other.test")
        assert (await rig.get(web.url(scheme="http"))).status_code == 403
    assert len(web.seen) == 1


async def test_a_tunnel_cannot_ask_for_a_denied_name(rig, web):
    _, writer = await rig.tunnel(f"api.test:{web.port}")
    with pytest.raises(ConnectionError):
        await writer.start_tls(trusting(WEB_CA), server_hostname="unlisted.test")
    assert rig.denied == [f"unlisted.test:{web.port}"]


async def test_a_change_ends_only_the_connections_that_it_forbids(rig, echo):
    kept, keeper = await rig.tunnel(f"api.test:{echo.port}")
    cut, cutter = await rig.tunnel(f"other.test:{echo.port}")
    assert await kept.readline() == await cut.readline() == b"hi\n"
    await rig.allow("api.test", "127.0.0.1")
    with pytest.raises(ConnectionResetError):
        await cut.read()
    keeper.write(b"still\n")
    assert await kept.readline() == b"still\n"
    await rig.allow("api.test")
    with pytest.raises(ConnectionResetError):
        await kept.read()
    cutter.close()


async def test_any_protocol_passes_directly_with_half_close(rig, echo):
    rig.add_secret()  # interception must leave alone what is not HTTP
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.listen(Target("api.test", echo.port)))
    assert await reader.readline() == b"hi\n"
    writer.write(b"\0\xff")
    writer.write_eof()
    assert await reader.read() == b"\0\xffbye\n"
    writer.close()


async def test_a_direct_denial_speaks_the_clients_protocol(rig):
    port = rig.listen(Target("unlisted.test", 443))
    assert b"unlisted.test:443 is refused" in await rig.raw(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", port)
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        await asyncio.open_connection("127.0.0.1", port, ssl=trusting(WEB_CA))
    with pytest.raises(ConnectionResetError):
        await rig.raw(b"", port)


async def test_failures_upstream_are_a_502_that_says_why(rig, web):
    await rig.allow("*.test", "127.0.0.1")
    with dead_port() as port:
        response = await rig.get(f"http://api.test:{port}/")
    assert (response.status_code, response.text) == (
        502,
        f"Torpor: cannot reach api.test:{port}: connection refused\n",
    )
    assert (await rig.get("http://absent.test/")).headers["Torpor-Error"] == "upstream_unknown"
    with pytest.raises(httpx.TransportError):
        await rig.get(web.url("/cut-off", scheme="http"))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\0\1\2\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET ftp://api.test/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET http://api.test@other.test/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET http://[/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"CONNECT api.test HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"CONNECT 2130706433:1 HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (
            b"POST http://api.test/ HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n",
            400,
        ),
        (b"GET http://api.test/ HTTP/1.1\r\nHost: a\r\nX: " + b"x" * 66_000 + b"\r\n\r\n", 431),
        (b"GET http://api.test/ HTTP/1.1\r\nX: " + b"x" * 2_000_000, 431),
    ],
    ids=lambda value: str(value)[:50],
)
async def test_bad_requests_are_refused(rig, data, status):
    assert (await rig.raw(data)).startswith(b"HTTP/1.1 %d Torpor: " % status)
    assert rig.looked_up == []


async def test_a_slow_sender_is_timed_out(rig, monkeypatch):
    monkeypatch.setattr(http_server, "HEAD_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    writer.write(b"GET http://api.test/ HT")
    assert (await reader.read()).startswith(b"HTTP/1.1 408")
    writer.close()


async def test_connections_have_a_limit(rig, web, echo):
    rig.outbound.max_flows = 2
    held = [await rig.tunnel(f"api.test:{echo.port}") for _ in range(2)]
    response = await rig.get(web.url(scheme="http"))
    assert (response.status_code, response.headers["Torpor-Error"]) == (503, "too_many_connections")
    for _, writer in held:
        writer.close()
    await until(lambda: not rig.outbound.flows)
    assert (await rig.get(web.url())).text == "hello"


async def test_an_unlisted_host_can_be_asked_about_and_granted(rig, echo):
    asked, granted = [], []

    async def decide(sandbox_id, target):
        asked.append(target.host)
        return target.host == "api.test"

    async def grants(sandbox_id):
        return granted

    rig.hooks.decide = decide
    rig.hooks.grants.append(grants)
    await rig.allow("127.0.0.1", unlisted="ask")
    once, once_writer = await rig.tunnel(f"api.test:{echo.port}")
    assert "not approved" in (await rig.get("http://other.test/")).text
    granted += parse_rules(["other.test"])
    lapsing, lapsing_writer = await rig.tunnel(f"other.test:{echo.port}")
    assert await once.readline() == await lapsing.readline() == b"hi\n"
    assert asked == ["api.test", "other.test"]
    granted.clear()
    await rig.outbound.apply()
    with pytest.raises(ConnectionResetError):
        await lapsing.read()
    once_writer.write(b"alive\n")
    assert await once.readline() == b"alive\n"
    once_writer.close()
    lapsing_writer.close()


@pytest.mark.parametrize("way", ["plain", "tls 1.2", "tls 1.3", "intercepted"])
async def test_observers_see_a_guest_wait_for_its_reply(rig, web, way):
    class Gate(FlowObserver):
        held = 0

        async def delivering(self, flow):
            self.held += 1
            await thawed.wait()

    thawed, gate = asyncio.Event(), Gate()
    thawed.set()
    rig.hooks.observers.append(gate)
    if way == "intercepted":
        rig.add_secret()
    web.context.maximum_version = ssl.TLSVersion.TLSv1_2 if way == "tls 1.2" else ssl.TLSVersion.TLSv1_3
    async with rig.client() as client:
        for count in (1, 2):
            call = asyncio.create_task(
                client.get(web.url("/slow", scheme="http" if way == "plain" else "https"))
            )
            await until(lambda: len(web.seen) == count)  # noqa: B023
            await asyncio.sleep(0.05)  # for the session tickets to pass
            (flow,) = rig.outbound.flows
            assert flow.awaiting
            thawed.clear()
            gate.held = 0
            web.proceed.release()
            await until(lambda: gate.held)
            assert not call.done()
            thawed.set()
            assert (await call).text == "at last"
            assert not flow.awaiting


async def test_the_daemon_can_make_a_request_for_the_guest(rig, web):
    rig.add_secret("token")
    async with rig.outbound.request(Request.to("get", web.url("/?q=é f"))) as response:
        assert await read(response.body, 100) == b"hello"
    assert (web.seen[0].path, web.seen[0].headers["Authorization"]) == ("/?q=%C3%A9%20f", "Bearer token")
    with pytest.raises(ForbiddenError, match=r"unlisted\.test"):
        async with rig.outbound.request(Request.to("GET", web.url(host="unlisted.test"))):
            pass
    with pytest.raises(InvalidError):
        Request.to("GET", web.url(), {"X": "a\r\nInjected: 1"})


async def test_wrappers_see_intercepted_requests_without_their_secrets(rig, web):
    async def wrap(sandbox_id, request, forward):
        assert b"token" not in repr(request.headers).encode()
        return Response.of(200, [], b"replayed") if request.path == b"/again" else await forward(request)

    rig.add_secret("token", hosts=["api.test"])
    rig.hooks.wrappers.append(wrap)
    assert (await rig.get(web.url())).text == "hello"
    assert (await rig.get(web.url("/again", host="other.test"))).status_code == 404
    rig.hooks.intercepts.append(lambda sandbox_id, target: target.host == "other.test")
    assert (await rig.get(web.url("/again", host="other.test"))).text == "replayed"

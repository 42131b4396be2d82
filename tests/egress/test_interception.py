"""How secrets are added, and what must pass unchanged meanwhile, with no sandbox."""

import asyncio
import base64
import hashlib
import ssl
from ipaddress import ip_address

import pytest
from egress.rig import TORPOR_CA, VALUE, until
from egress.servers import BLOCK, GZIPPED, WEB_CA, Web, trusting

from torpor.network import outbound
from torpor.network.authority import Authority
from torpor.network.rules import Target, parse_rules


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


@pytest.mark.parametrize(
    ("secret", "sent", "expected"),
    [
        ({}, None, f"Bearer {VALUE}"),
        ({}, "Bearer held", f"Bearer {VALUE}"),
        ({}, "token held", f"token {VALUE}"),
        ({}, "Bearer other", f"Bearer {VALUE}"),
        ({}, "echo this: held", f"Bearer {VALUE}"),
        ({}, "Basic !", f"Bearer {VALUE}"),
        ({}, basic("me:held"), basic(f"me:{VALUE}")),
        ({"value": "Token abc"}, "Bearer held", "Token abc"),
        ({"basic_user": b"git"}, None, basic(f"git:{VALUE}")),
        ({"basic_user": b"git"}, "Bearer held", f"Bearer {VALUE}"),
        ({"header": "X-Api-Key"}, None, VALUE),
        ({"header": "X-Api-Key"}, "held", VALUE),
    ],
)
async def test_the_header_is_added(rig, web, secret, sent, expected):
    rig.add_secret(**secret)
    name = secret.get("header", "Authorization")
    await rig.get(web.url(), headers={name.lower(): sent} if sent else {})
    assert web.seen[0].headers.get_all(name) == [expected]


async def test_the_placeholder_picks_among_secrets_for_one_header(rig, web):
    rig.add_secret("first", placeholder="one")
    rig.add_secret("second", placeholder="two")
    await rig.get(web.url(), headers={"Authorization": "Bearer two"})
    await rig.get(web.url())
    assert [seen.headers["Authorization"] for seen in web.seen] == ["Bearer second", "Bearer first"]


async def test_only_the_secrets_hosts_are_intercepted(rig, web):
    rig.add_secret()
    async with rig.client(TORPOR_CA) as only_torpor, rig.client(WEB_CA) as only_web:
        await only_torpor.get(web.url())
        await only_web.get(web.url(host="other.test"), headers={"Authorization": "Bearer held"})
    assert [seen.headers["Authorization"] for seen in web.seen] == [f"Bearer {VALUE}", "Bearer held"]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_redirect_does_not_carry_the_secret_away(rig, web, scheme):
    rig.add_secret()
    away = web.url("/?t=TOKEN", host="other.test", scheme=scheme)
    await rig.get(web.url("/redirect", scheme=scheme), params={"to": away}, follow_redirects=True)
    assert [seen.headers["Authorization"] for seen in web.seen] == [f"Bearer {VALUE}", None]
    assert web.seen[1].path == "/?t=held"


async def test_requests_that_could_bring_the_secret_elsewhere_are_refused(rig, web):
    rig.add_secret()
    assert (await rig.get(web.url(), headers={"Host": "other.test"})).status_code == 421
    async with rig.client() as client:
        assert (await client.request("TRACE", web.url())).status_code == 403
    assert web.seen == []


async def test_plain_http_to_a_public_address_gets_a_secret_only_by_request(rig, web, monkeypatch):
    monkeypatch.setattr(outbound, "is_closed", lambda address: address != ip_address("127.0.0.1"))
    rig.add_secret()
    rig.add_secret("plain", header="X-Key", plain_hosts=parse_rules(["api.test"]))
    await rig.get(web.url(scheme="http"))
    assert (web.seen[0].headers["Authorization"], web.seen[0].headers["X-Key"]) == (None, "plain")


async def test_an_untrusted_or_misnamed_server_never_sees_the_secret(rig, web):
    rig.add_secret(hosts=["*.test"])
    await rig.allow("*.test", "127.0.0.1")
    with Web(Authority(b"a stranger")) as impostor:
        for url in (impostor.url(), web.url(host="unlisted.test")):
            response = await rig.get(url)
            assert (response.status_code, response.headers["Torpor-Error"]) == (502, "upstream_untrusted")
    assert impostor.seen == web.seen == []


async def test_bodies_and_their_framing_pass_unchanged(rig, web):
    async def blocks():
        for _ in range(20):
            yield BLOCK

    rig.add_secret()
    digest = hashlib.sha256(BLOCK * 20).hexdigest()
    async with rig.client() as client:
        assert (await client.post(web.url("/digest"), content=BLOCK * 20)).text == digest
        assert (await client.post(web.url("/digest"), content=blocks())).text == digest
        download = await client.get(web.url("/blocks?count=20"))
        assert (download.content, download.headers["Content-Length"]) == (BLOCK * 20, str(20 << 20))
        assert (await client.head(web.url())).headers["Content-Length"] == "5"
        async with client.stream("GET", web.url("/gzip")) as response:
            assert b"".join([data async for data in response.aiter_raw()]) == GZIPPED
            assert (b"x-MiXed", b"case") in response.headers.raw
    assert [seen.headers["Content-Length"] for seen in web.seen[:2]] == [str(20 << 20), None]
    assert len({seen.client_port for seen in web.seen}) == 1


async def test_events_arrive_one_by_one(rig, web):
    rig.add_secret()
    async with rig.client() as client, client.stream("GET", web.url("/events")) as response:
        pieces = response.aiter_raw()
        assert await anext(pieces) == b"data: 1\n\n"
        web.proceed.release()
        assert [piece async for piece in pieces] == [b"data: 2\n\n"]


async def test_a_kept_connection_outlives_the_servers_and_sees_a_rotation(rig, web):
    rig.add_secret("old")
    async with rig.client() as client:
        await client.get(web.url("/hang-up"))
        (flow,) = rig.outbound.flows
        rig.secrets.clear()
        rig.add_secret("new")
        assert (await client.get(web.url())).text == "hello"
        assert rig.outbound.flows == {flow}
    assert [seen.headers["Authorization"] for seen in web.seen] == ["Bearer old", "Bearer new"]


async def test_a_guest_that_hangs_up_frees_the_server(rig, web):
    rig.add_secret()
    async with rig.client() as client, client.stream("GET", web.url("/forever")) as response:
        await anext(response.aiter_raw())
    await until(lambda: not rig.outbound.flows)
    assert len(web.seen) == 1


async def test_upgrades_and_continue_work_without_the_proxy(rig, web):
    rig.add_secret()
    strict = trusting(TORPOR_CA)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    port = rig.listen(Target("api.test", web.port))
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=strict, server_hostname="api.test")
    writer.write(
        b"POST /digest HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n"
    )
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"x")
    await reader.readuntil(hashlib.sha256(b"x").hexdigest().encode())
    writer.write(b"GET /upgrade HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\n")
    assert (await reader.readuntil(b"ready\n")).startswith(b"HTTP/1.1 101")
    writer.write(b"quiet\n")
    assert await reader.readline() == b"QUIET\n"
    assert web.seen[1].headers["Authorization"] == f"Bearer {VALUE}"
    writer.close()


async def test_the_authority_is_the_same_for_the_same_operator_key(rig, web):
    rig.add_secret()
    async with rig.client(Authority(b"k" * 32)) as client:
        assert (await client.get(web.url())).text == "hello"
    assert Authority(b"j" * 32).id != TORPOR_CA.id

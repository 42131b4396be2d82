"""Requests, replies and rules. Both ends of every connection are in memory: nothing here opens a socket."""

import asyncio
import ssl
from ipaddress import ip_address

from fuzz.targets import CUT, target, text

from torpor.errors import TorporError, UnauthorizedError
from torpor.network import proxy, tls
from torpor.network.dialer import ServerConnection
from torpor.network.flows import EgressHooks
from torpor.network.host_proxy import HostProxy
from torpor.network.ingress.auth import Authenticator
from torpor.network.messages import Request
from torpor.network.outbound import Outbound
from torpor.network.pipes import Rewindable
from torpor.network.rules import Policy, Rule, parse_rules

POLICY = Policy(parse_rules(["*.allowed.test", "192.0.2.1"]))
REPLY = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nA: b\r\n\r\n"


class Script:
    """A pipe that says its lines, a few bytes at a time, and keeps what it hears."""

    def __init__(self, lines):
        self._lines, self.heard = lines, b""

    async def receive(self):
        await asyncio.sleep(0)
        data, self._lines = self._lines[:200], self._lines[200:]
        return data

    async def send(self, data):
        self.heard += data

    def is_quiet(self):
        return True

    def end(self):
        pass

    def close(self, reset=False):
        pass


class Servers:
    """In place of the dialer."""

    host_proxy = HostProxy()

    def __init__(self, reply):
        self._reply = reply

    async def resolve(self, target):
        return (target.address or ip_address("192.0.2.1"),)

    async def open(self, route, tunnel=True):
        assert route.target.host.endswith(".allowed.test") or route.target.host == "192.0.2.1"
        return ServerConnection(route, server := Script(self._reply), server)

    async def secure(self, link, target):
        pass


def _hello():
    client = ssl.create_default_context().wrap_bio(
        ssl.MemoryBIO(), sent := ssl.MemoryBIO(), False, "a.allowed.test"
    )
    try:
        client.do_handshake()
    except ssl.SSLWantReadError:
        return sent.read()


@target(
    b"GET http://a.allowed.test/?q HTTP/1.1\r\nHost: a.allowed.test\r\n\r\n" + CUT + REPLY,
    b"POST https://a.allowed.test:8/ HTTP/1.1\r\nHost: b.allowed.test\r\nExpect: 100-continue\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n" + CUT + REPLY,
    b"HEAD http://192.0.2.1 HTTP/1.0\r\n\r\n" + CUT + b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n",
    b"GET http://a.allowed.test/ HTTP/1.1\r\nHost: a.allowed.test\r\n"
    b"Connection: upgrade\r\nUpgrade: w\r\n\r\n" + CUT + b"HTTP/1.1 101 Yes\r\nUpgrade: w\r\n\r\nbytes",
    b"CONNECT a.allowed.test:443 HTTP/1.1\r\nHost: a\r\n\r\n" + _hello(),
    b"CONNECT a.allowed.test:80 HTTP/1.1\r\nHost: a\r\n\r\n"
    b"GET / HTTP/1.1\r\nHost: a.allowed.test\r\n\r\n" + CUT + REPLY,
    refusal=(TorporError, ConnectionError),
)
async def proxy_request(data):
    request, _, reply = data.partition(CUT)
    await proxy.serve_proxy(
        Outbound("sb", POLICY, Servers(reply), EgressHooks()), None, guest := Script(request)
    )
    if b"Torpor-Error" in guest.heard:
        raise TorporError("it was refused in HTTP")


@target(_hello(), refusal=ConnectionError)
async def tls_hello(data):
    pipe = Rewindable(Script(data))
    name = await tls.peek_server_name(pipe)
    left = b""
    while more := await pipe.receive():
        left += more
    assert left == data
    if name is None:
        raise ConnectionError("it names no server")


@target(
    b"*.a.test:443 https://b.a.test/", b"10.1.0.0/16 10.1.2.3:5", b"[fd00::/8]:80 * ::1", "é.test".encode()
)
def egress_rules(data):
    """A rule is stored as text, so that text must mean the same. What covers a rule allows what it does."""
    rules = parse_rules(text(data).split(" ")[:4])
    for rule in rules:
        assert Rule.parse(str(rule)) == rule
        assert rule.covers(rule)
        for other in rules:
            if rule.covers(other) and not isinstance(other.hosts, str):
                for address in (other.hosts[0], other.hosts[-1]):
                    named = Request.to("GET", f"http://{Rule(str(address), other.port or 1)}").target
                    assert rule.matches(named) or not other.matches(named)


@target(b"GET https://a.test:8443/b?c=%20#d\nAccept: */*", b"post http://[::1]\nHost: a")
def request_url(data):
    first, *lines = text(data).split("\n")
    method, _, url = first.partition(" ")
    request = Request.to(method, url, [line.partition(":")[::2] for line in lines])
    assert Request.to(request.method, request.url).target == request.target


@target(
    b"/?a=1&torpor_token=x\nReferer: /?token=y\nCookie: a=b; torpor_listener=1.%s\nOrigin: http://a\nHost: a"
    % (b"z" * 32),
    b"/\nAuthorization: Basic dXNlcjpwYXNz\nTorpor-Token: x",
)
def listener_pass(data):
    path, *lines = data.split(b"\n")
    headers = [line.partition(b": ")[::2] for line in lines]
    token = "".join(map(chr, range(0x100, 0x140)))  # too long for the fuzzer to come by
    Authenticator(token, 0, secure=False).admit(path, headers, public=True)
    try:
        Authenticator(token, 0, secure=False).admit(path, headers, public=False)
    except UnauthorizedError:
        return
    assert token.encode() in data

"""A server that allows each key two calls a second, and so twenty at once."""

import asyncio
import http.server
import threading
from types import SimpleNamespace

import e2b
import pytest
from support.homes import Home
from support.serving import serve
from support.threads import Threads
from support.waiting import refused
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from torpor import AsyncSandbox, RateLimitError, Sandbox, WaitTimeoutError
from torpor.features.auth.rate_limit import BURST_SECONDS, Buckets
from torpor.sdk import transport
from torpor.sdk.client import Client
from torpor.sdk.terminal import Terminal
from torpor.sdk.transport import Endpoint, finish

RATE = 2
BURST = RATE * BURST_SECONDS


@pytest.fixture(scope="module")
def server(shared_home):
    with (
        Home(like=shared_home, TORPOR_POOL_SIZE="0", TORPOR_RATE_LIMIT=str(RATE)) as home,
        serve(home) as made,
    ):
        yield made
        assert "Traceback" not in made.log_path.read_text()


@pytest.fixture(scope="module")
def box(server):
    return Sandbox.create().id


def use_up(server, key, path="/v1/whoami"):
    """The replies up to the first refusal."""
    replies = []
    with server.http(key) as client:
        while len(replies) < 1000 and (not replies or replies[-1].status_code != 429):
            replies.append(client.get(path))
    assert replies[-1].status_code == 429
    return replies


def test_a_bucket_allows_a_burst_and_then_its_rate():
    buckets = Buckets(4)
    assert [buckets.take("a", 100) for _ in range(42)] == [0] * 40 + [0.25] * 2
    assert buckets.take("b", 100) == 0
    assert [buckets.take("a", 101) for _ in range(5)] == [0] * 4 + [0.25]
    assert [buckets.take("a", 101, max_wait=0.5) for _ in range(4)] == [0.25, 0.5, 0.75, 0.75]
    assert sum(buckets.take("a", 10_000) == 0 for _ in range(99)) == 40


def test_a_key_past_its_rate_is_told_when_to_return_and_nobody_else_suffers(server):
    *allowed, refusal = use_up(server, server.key("agent"))
    assert len(allowed) >= BURST and {reply.status_code for reply in allowed} == {200}
    error = refusal.json()["error"]
    assert (refusal.headers["retry-after"], error["code"], error["retryable"]) == ("1", "rate_limited", True)
    with server.http(server.key("agent")) as other:
        assert other.get("/v1/whoami").status_code == 200
    assert {server.local.get("/v1/whoami").status_code for _ in range(5 * BURST)} == {200}


def test_a_key_is_limited_on_the_owners_socket_too(server):
    """That is where `torpor mcp --listen` sends its callers."""
    headers = {"authorization": f"Bearer {server.key('agent')}"}
    assert any(server.local.get("/v1/whoami", headers=headers).status_code == 429 for _ in range(1000))


def test_strangers_are_limited_apart_from_the_keys_at_their_address(server):
    assert use_up(server, "torpor_" + "0" * 40)[0].status_code == 401
    assert use_up(server, None)[-1].headers["retry-after"] == "1"
    assert use_up(server, None, "/v2/sandboxes")[-1].headers["retry-after"] == "1"
    with server.http(server.key()) as keyed, server.http() as nobody:
        assert (keyed.get("/v1/whoami").status_code, nobody.get("/health").status_code) == (200, 200)


def test_a_console_session_shares_the_limit_of_its_key(server):
    with server.http(key := server.key()) as client:
        code = client.post("/v1/console/sign-in").json()["code"]
        session = client.post("/console/session", json={"code": code}).json()["key"]
    use_up(server, key)
    assert len(use_up(server, session)) < BURST


def test_a_terminal_is_refused_at_its_handshake(server, box):
    use_up(server, key := server.key())
    url = f"ws{server.url.removeprefix('http')}/v1/sandboxes/{box}/processes/none/terminal"
    with pytest.raises(InvalidStatus) as caught:
        for _ in range(200):
            connect(url, additional_headers={"x-api-key": key}, proxy=None).close()
    assert (caught.value.response.status_code, caught.value.response.headers["retry-after"]) == (429, "1")


def test_every_client_gets_through_in_the_end(server, box):
    """Each has a key of its own that is used up, and they wait side by side."""

    def client(blocking):
        use_up(server, key := server.key())
        return Client([Endpoint(server.url)], blocking=blocking, api_key=key)

    info = server.local.get(f"/v1/sandboxes/{box}").json()

    def blocking():
        sandbox = Sandbox(client(True), info)
        for _ in range(3):
            sandbox.exec("echo once >> /tmp/log")
        return sandbox.files.read("/tmp/log")

    def piped():
        sandbox = Sandbox(client(True), info)
        for _ in range(3):
            sandbox.files.write("/tmp/piped", iter([b"cannot ", b"be repeated"]))
        return sandbox.files.read("/tmp/piped")

    async def together():
        sandbox = AsyncSandbox(client(False), info)
        return [each.stdout for each in await asyncio.gather(*(sandbox.exec("echo a") for _ in range(3)))]

    def theirs():
        key = server.key()
        options = {"api_url": server.url, "sandbox_url": server.url, "api_key": key.replace("torpor", "e2b")}
        sandbox = e2b.Sandbox.connect(box, **options)
        use_up(server, key)
        return [sandbox.commands.run("echo b").stdout for _ in range(3)]

    with Threads() as pool:
        running = [pool.submit(each) for each in (blocking, piped, lambda: asyncio.run(together()), theirs)]
    expected = [b"once\n" * 3, b"cannot be repeated", ["a\n"] * 3, ["b\n"] * 3]
    assert [each.result() for each in running] == expected


@pytest.fixture
def busy(monkeypatch):
    """A client of a proxy that always asks for 20 s, and the sleeps that it takes, on a clock of its own."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # which a WebSocket's client requires

        def refuse(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(429)
            self.send_header("Retry-After", "20")
            self.send_header("Connection", "close")
            self.end_headers()

        do_GET = do_POST = refuse

    async def sleep(seconds, blocking):
        sleeps.append(seconds)

    class Clock:
        monotonic = staticmethod(lambda: sum(sleeps))

    sleeps = []
    monkeypatch.setattr(transport, "sleep", sleep)
    monkeypatch.setattr("torpor.sdk.client.time", Clock)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield Client([Endpoint(f"http://127.0.0.1:{proxy.server_port}")], blocking=True), sleeps
        proxy.shutdown()


@pytest.mark.parametrize(
    ("call", "error", "seconds"),
    [
        (lambda sandbox: sandbox.exec("true", timeout=50), RateLimitError, 50),
        (lambda sandbox: sandbox.run_code("1", timeout=5), RateLimitError, 5),
        (lambda sandbox: sandbox.pause(), RateLimitError, 300),
        (lambda sandbox: finish(sandbox._client.json("GET", "/whoami", timeout=30)), WaitTimeoutError, 30),
    ],
    ids=["exec", "run_code", "no timeout", "a wait"],
)
def test_the_sdk_waits_as_long_as_it_is_asked_but_not_past_its_timeout(
    server, box, busy, call, error, seconds
):
    client, sleeps = busy
    with refused(error.default_code):
        call(Sandbox(client, server.local.get(f"/v1/sandboxes/{box}").json()))
    assert sum(sleeps) == pytest.approx(seconds)
    assert all(each >= 20 for each in [each for each in sleeps if each > 1e-6][:-1])


def test_a_terminal_waits_as_long_as_any_call(busy):
    client, sleeps = busy
    with refused("rate_limited"):
        next(Terminal(SimpleNamespace(_client=client, _path="/sandboxes/a/processes/b")).output())
    assert 300 <= sum(sleeps) <= 325

import gzip
import json
import random
import subprocess
import time
from urllib.parse import urlsplit

import httpx
import pytest
from support.sites import PORT, client, dial, get, head, read_all, serving, websocket
from support.waiting import refused, until
from websockets.exceptions import ConnectionClosed, InvalidStatus

from torpor import AsyncSandbox, Sandbox


@pytest.fixture(scope="module")
def site(shared_home):
    sandbox, web = serving()
    with sandbox:
        yield sandbox, web


@pytest.fixture
def web(site):
    return site[0].listener(PORT)


def seen(response):
    assert response.status_code == 200, response.text
    return {name.lower(): value for name, value in response.json()["headers"]}


def test_a_private_listener_refuses_all_but_its_own_token(site, web):
    other = site[0].listener(3002)
    assert urlsplit(other.url).hostname != urlsplit(web.url).hostname
    for headers in ({}, other.headers, {"Authorization": "Basic \xff".encode("latin-1")}):
        response = get(web, headers=headers)
        assert (response.status_code, response.headers["torpor-error"]) == (401, "unauthorized")
    assert get(web, "/?" + urlsplit(other.link()).query, headers={}).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        websocket(web, additional_headers={})


def test_no_form_of_the_token_reaches_the_guest(web):
    query = urlsplit(web.link()).query
    for path, options in [
        ("/", {}),
        ("/", {"headers": {"X-Torpor-Token": web.token}}),
        ("/", {"headers": {}, "auth": ("anyone", web.token)}),
        (f"/?token={web.token}", {"headers": {}}),
        (f"/?{query}", {"headers": {"Referer": f"{web.url}/?{query}"}}),
        ("/", {"headers": {"Cookie": f"torpor_listener={web.token}"}}),
    ]:
        response = get(web, path, **options)
        assert not {"authorization", "cookie"} & seen(response).keys()
        assert web.token not in response.text and "torpor" not in response.text.lower()
        assert response.json()["target"] == "/"


def test_the_guests_own_credentials_pass(web):
    headers = {"Authorization": "Bearer theirs", "Cookie": f"a=1; torpor_listener={web.token}; b=2"}
    response = get(web, "/?token=theirs", headers=headers)
    assert (seen(response)["authorization"], seen(response)["cookie"]) == ("Bearer theirs", "a=1; b=2")
    assert response.json()["target"] == "/?token=theirs"


def test_a_link_signs_in_until_it_expires(web):
    with client(web, headers={}) as visitor:
        assert visitor.get(web.link(60)).status_code == 200
        assert visitor.get("/later").status_code == 200
        assert visitor.post("/", headers={"Origin": "http://other.test"}).status_code == 403
        assert visitor.post("/", headers={"Origin": web.url}).status_code == 200
    link = web.link(0.01)
    time.sleep(0.05)
    assert get(web, link, headers={}).headers["torpor-error"] == "link_expired"
    assert get(web, link.replace("=1", "=9"), headers={}).status_code == 401


def test_a_browser_is_sent_on_to_a_url_without_the_token_and_never_to_another_host(web):
    with dial(web) as connection:
        line = f"GET //other.test/?a=1&{urlsplit(web.link()).query} HTTP/1.1"
        connection.sendall(head(web, line, "Accept: text/html", "Connection: close"))
        assert b"\r\nLocation: /.//other.test/?a=1\r\n" in read_all(connection)


def test_a_guest_sets_cookies_for_itself_alone(web):
    assert get(web, "/cookies").headers.get_list("set-cookie") == ["wide=1; Path=/"]


@pytest.mark.parametrize("target", ["/a%2Fb/../c//d%20?x=%7e+1&&y=;z&x", "//x?", "/%00/%zz?=&"])
def test_paths_and_queries_pass_byte_for_byte(web, target):
    with dial(web) as connection:
        connection.sendall(head(web, f"GET {target} HTTP/1.1", "Connection: close"))
        assert json.loads(read_all(connection).partition(b"\r\n\r\n")[2])["target"] == target


def test_bodies_pass_byte_for_byte_and_unbuffered(web):
    data = random.Random(1).randbytes(6 << 20)
    with client(web) as visitor:
        with visitor.stream("GET", "/gzip") as response:
            assert b"".join(response.iter_raw()) == gzip.compress(b"squeezed " * 999, mtime=0)
        assert visitor.post("/echo", content=data).content == data
        assert visitor.post("/echo", content=iter([b"in ", b"pieces"])).content == b"in pieces"
        assert visitor.head("/page").headers["content-length"] == "15"
        with visitor.stream("GET", "/stream") as response:
            assert next(response.iter_raw()) == b"first"


def test_host_header_rewrites_host_for_http_and_websocket(site, web):
    assert seen(get(web))["host"] == urlsplit(web.url).netloc
    again = site[0].listener(PORT, host_header="localhost:3000")
    assert (again.url, again.token) == (web.url, web.token)
    assert seen(get(web))["host"] == "localhost:3000"
    with websocket(web, origin=web.url) as connection:
        connection.send("seen")
        headers = dict(json.loads(connection.recv(60))["headers"])
    assert (headers["Host"], headers["Origin"]) == ("localhost:3000", "http://localhost:3000")
    assert "Authorization" not in headers


@pytest.mark.slow  # it needs curl on the host
def test_curl_needs_no_set_up(site, web):
    named = f"http://{PORT}-{site[0].id}.localhost:{urlsplit(web.url).port}"
    for url in (web.url, named):
        command = ["curl", "-sf", "--noproxy", "*", "-H", f"Torpor-Token: {web.token}", f"{url}/page"]
        assert subprocess.check_output(command, timeout=60) == b"<h1>inside</h1>"


def test_a_port_that_does_not_answer_gives_a_502_that_says_so(site, web):
    response = get(site[0].listener(3999, public=True))
    assert response.status_code == 502 and "nothing listens on port 3999" in response.text
    assert get(web, "/garbage").status_code == 502


def test_malformed_requests_are_refused(web):
    for request, status in [
        (head(web, "GET / HTTP/1.1", "Big: " + "x" * 300_000), 431),
        (head(web, "POST / HTTP/1.1", "Content-Length: 1", "Transfer-Encoding: chunked"), 400),
        (head(web, "POST / HTTP/1.1", "Transfer-Encoding: chunked") + b"zz\r\n", 400),
        (head(web, "CONNECT a.test:1 HTTP/1.1"), 400),
        (b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", 404),
        (b"\x16\x03\x01\0\r\n\r\n", 400),
    ]:
        with dial(web) as connection:
            connection.sendall(request)
            assert read_all(connection).startswith(b"HTTP/1.1 %d " % status)
    assert get(web).status_code == 200


def test_bad_options_are_refused(site):
    sandbox = site[0]
    for port in (0, 65536, -1):
        with refused("invalid_port"):
            sandbox.listener(port)
    with refused("invalid_host_header"):
        sandbox.listener(PORT, host_header="a\r\nEvil: 1")
    with refused("invalid_duration"):
        sandbox.listener(PORT).link(0)
    with refused("no_link"):
        sandbox.listener(PORT, tcp=True).link()
    with refused("invalid_port"):
        Sandbox.create_service("true", ports=3000)


def test_closing_ends_connections_and_the_token(home):
    sandbox, web = serving()
    with websocket(web) as connection:
        web.close()
        web.close()
        with pytest.raises(ConnectionClosed):
            connection.recv(60)
    assert get(web).status_code == 404 and sandbox.listeners() == []
    again = sandbox.listener(PORT)
    assert get(again, headers=web.headers).status_code == 401
    sandbox.terminate()
    assert get(again).status_code == 404
    with refused("sandbox_terminated"):
        sandbox.listener(PORT)


def test_slow_senders_and_too_many_connections_meet_their_limits(new_home):
    new_home(
        TORPOR_LISTENER_PATIENCE="2", TORPOR_LISTENER_CONNECTIONS="2", TORPOR_LISTENER_TOTAL_CONNECTIONS="8"
    )
    _, web = serving()
    with dial(web) as slow_head, dial(web) as slow_body:
        slow_head.sendall(b"GET / HT")
        slow_body.sendall(head(web, "POST / HTTP/1.1", "Content-Length: 9") + b"x")
        assert read_all(slow_head).startswith(b"HTTP/1.1 408 ")
        assert read_all(slow_body).startswith(b"HTTP/1.1 408 ")
    with websocket(web), websocket(web):
        response = get(web)
        assert (response.status_code, response.headers["torpor-error"]) == (503, "too_many_connections")
    silent = [dial(web) for _ in range(12)]
    until(lambda: get(web).status_code == 200)
    assert read_all(silent[0]) == b"", "the oldest gave way, before its time was up"
    for connection in silent:
        connection.close()


def test_a_service_that_cannot_start_says_why_and_leaves_nothing(home):
    before = Sandbox.list()
    with refused("service_not_ready") as caught:
        Sandbox.create_service("echo no such module; exit 1", ports=[PORT])
    assert "no such module" in str(caught.value) and Sandbox.list() == before


async def test_the_asynchronous_form(home):
    command = "python3 -m http.server 3000"
    sandbox = await AsyncSandbox.create_service(command, ports=[PORT], idempotency_key="once")
    assert await AsyncSandbox.create_service(command, ports=[PORT], idempotency_key="once") == sandbox
    (web,) = await sandbox.listeners()
    async with httpx.AsyncClient(trust_env=False, timeout=60) as visitor:
        assert "Directory listing" in (await visitor.get(await web.link())).text
    await web.close()


def test_the_command_line(shared_home, site):
    sandbox = site[0].id
    opened = shared_home.json("listener", sandbox, PORT)
    assert opened in shared_home.json("listener", "ls", sandbox)
    link = shared_home.cli("listener", "link", sandbox, PORT, "--expires-in", "5m").stdout.strip()
    assert httpx.get(link, trust_env=False, timeout=60).status_code == 200
    shared_home.cli("listener", "close", sandbox, PORT)
    assert "has no listener" in shared_home.cli("listener", "link", sandbox, PORT, check=False).stderr

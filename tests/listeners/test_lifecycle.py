"""Listeners through the moves of their sandbox, and of the daemon."""

import os
import random
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from support.ordinary import OrdinaryHome
from support.sites import PORT, RAW_PORT, client, dial, get, kinds, read_all, serving, websocket
from support.threads import Threads
from support.waiting import refused, until
from websockets.exceptions import ConnectionClosed


def answers(listener):
    try:
        return get(listener).status_code == 200
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_twenty_requests_cause_one_wake_and_each_is_answered_once(home, tier):
    sandbox, web = serving()
    sandbox.sleep(tier)
    assert get(web, headers={}).status_code == 401 and sandbox.info().state == "sleeping"
    with client(web) as visitor, Threads(20) as threads:
        numbers = threads.map(lambda _: visitor.post("/", content=b"x").json()["number"], range(20))
        assert sorted(numbers) == list(range(1, 21))
    assert [event.data for event in kinds(sandbox, "woke")] == [{"tier": tier, "why": "traffic"}]


def test_a_request_that_crosses_a_sleep_is_answered(home):
    sandbox, web = serving()
    with client(web) as visitor, Threads(1) as threads:
        sleeping = threads.submit(lambda: [sandbox.sleep() for _ in range(4)])
        for number in range(1, 3000):
            assert visitor.post("/", content=b"x").json()["number"] == number
            if sleeping.done():
                break
        sleeping.result()


def test_the_url_stays_through_pause_stop_start_and_promote(home):
    sandbox, web = serving()
    sandbox.pause()
    response = get(web)
    assert (response.status_code, response.headers["torpor-error"]) == (503, "sandbox_paused")
    assert sandbox.info().state == "paused"
    sandbox.resume()
    assert get(web).json()["number"] == 1
    (fork,) = sandbox.fork()
    assert fork.listeners() == []
    theirs = fork.listener(PORT)
    assert get(theirs, headers=web.headers).status_code == 401
    assert [get(theirs).json()["number"] for _ in range(2)] == [2, 3]
    fork.promote()
    assert get(web).json()["number"] == 4 and get(theirs).status_code == 404
    sandbox.stop()
    assert get(web).status_code == 503
    sandbox.start()
    until(lambda: answers(web))
    assert vars(sandbox.listener(PORT)) == vars(web)


def test_connections_go_on_after_a_sleep_to_disk_and_end_with_a_rollback(home):
    sandbox, web = serving()
    point = sandbox.checkpoint()
    with websocket(web) as connection, dial(sandbox.listener(RAW_PORT, tcp=True)) as raw:
        connection.send("before")
        raw.sendall(b"a")
        assert (connection.recv(60), raw.recv(1)) == ("1 before", b"a")
        assert sandbox.sleep("disk").tier == "disk"
        connection.send("after")
        assert connection.recv(60) == "2 after"
        sandbox.sleep("disk")
        raw.shutdown(socket.SHUT_WR)
        assert read_all(raw) == b"[1]"
        sandbox.pause("disk")
        connection.send("held")
        with pytest.raises(TimeoutError):
            connection.recv(0.3)
        assert sandbox.info().state == "paused"
        sandbox.resume()
        assert connection.recv(60) == "3 held"
        sandbox.rollback(point)
        with pytest.raises(ConnectionClosed):
            connection.recv(60)


def bound_to(listener):
    port = f"{urlsplit(listener.url).port:04X}"
    lines = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return [line[1][:8] for line in lines if line[1].endswith(f":{port}") and line[3] == "0A"]


def test_raw_tcp_wakes_and_binds_to_loopback_unless_public(home):
    sandbox, _ = serving()
    raw, data = sandbox.listener(RAW_PORT, tcp=True), random.Random(2).randbytes(3 << 20)
    assert raw.token is None and bound_to(raw) == ["0100007F"]
    sandbox.sleep()
    with dial(raw) as connection, Threads(1) as threads:
        echoed = threads.submit(read_all, connection)
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        assert echoed.result() == data + b"[%d]" % len(data)
    sandbox.pause()  # so that nothing is behind the port while it is public
    assert sandbox.listener(RAW_PORT, tcp=True, public=True).url == raw.url and bound_to(raw) == ["00000000"]
    raw.close()
    assert bound_to(raw) == []


def test_urls_and_links_outlive_the_daemon_even_if_the_port_is_taken_for_a_while(new_home):
    home = new_home()
    sandbox, web = serving()
    raw, link = sandbox.listener(RAW_PORT, tcp=True), web.link()
    sandbox.sleep("disk")
    home.kill_daemon()
    with socket.create_server(("127.0.0.1", urlsplit(web.url).port)):
        home.start_daemon()
        with refused("host_port_taken"):
            sandbox.listener(PORT)
    until(lambda: answers(web))
    assert get(web, link, headers={}).status_code == 200
    with dial(raw) as connection:
        connection.sendall(b"x")
        assert connection.recv(1) == b"x"


def test_http_listeners_hold_no_descriptor_each_and_have_a_limit(new_home):
    home = new_home()
    sandbox, _ = serving()
    pid = home.pid  # asking opens a connection, which must not be counted
    sandbox.sleep("disk")

    def sockets():
        return sum(each.is_socket() for each in Path(f"/proc/{pid}/fd").iterdir())

    before = sockets()
    assert len({sandbox.listener(port).url for port in range(1, 64)}) == 63
    assert sockets() <= before + 1 and sandbox.info().state == "sleeping"
    with refused("too_many_listeners"):
        sandbox.listener(64)


def test_listeners_serve_and_wake_for_an_ordinary_user(shared_home):
    with OrdinaryHome(like=shared_home) as user:
        sandbox, web = serving()
        raw = sandbox.listener(RAW_PORT, tcp=True)
        for disturb in (lambda: None, user.kill_daemon):
            disturb()
            sandbox.sleep("disk")
            assert get(web).status_code == 200 and get(web, headers={}).status_code == 401
            with dial(raw) as connection:
                connection.sendall(b"x")
                assert connection.recv(1) == b"x"


def test_the_command_line_warns_when_a_proxy_would_get_the_requests(home, sandbox):
    host = urlsplit(sandbox.listener(PORT).url).hostname
    for exempt, warned in (("127.0.0.1", True), (host, False)):
        env = os.environ | {"http_proxy": "http://127.0.0.1:9", "no_proxy": exempt}
        said = home.cli("listener", sandbox.id, PORT, env=env).stderr
        assert (f"add {host} to NO_PROXY" in said) is warned


def test_the_guests_proxy_cannot_be_opened_to_clients(sandbox):
    with refused("invalid_port"):
        sandbox.listener(15080, tcp=True)

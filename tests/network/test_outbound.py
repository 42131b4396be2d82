import json

import pytest
from egress.servers import dead_port
from network.setting import ALLOWED, curl, read_until, talker
from support.waiting import refused, until

from torpor import Sandbox

WAYS = {"proxied": [], "direct": ["--noproxy", "*"]}


@pytest.mark.parametrize("way", WAYS)
def test_rules_hold_with_and_without_the_proxy(sandbox, web, way):
    for scheme in ("http", "https"):
        assert curl(sandbox, *WAYS[way], web.url(scheme=scheme)).stdout == "hello"
    assert curl(sandbox, *WAYS[way], web.url(host="unlisted.test")).exit_code != 0
    assert len(web.seen) == 2
    assert {e.data["host"] for e in sandbox.events() if e.kind == "egress_denied"} == {"unlisted.test"}
    sandbox.set_egress([])
    assert curl(sandbox, *WAYS[way], web.url()).exit_code != 0
    assert len(web.seen) == 2


def test_a_denial_names_the_host(sandbox, web):
    assert (
        f"unlisted.test:{web.port} is refused" in curl(sandbox, web.url("/", "unlisted.test", "http")).stdout
    )
    fetch = f"import urllib.request; urllib.request.urlopen({web.url(host='unlisted.test')!r})"
    assert f"unlisted.test:{web.port} is refused" in sandbox.exec(["python3", "-c", fetch]).stderr
    with dead_port() as port:
        assert "connection refused" in curl(sandbox, f"http://api.test:{port}/").stdout


def test_the_guest_can_ask_what_was_refused_when_its_client_does_not_say(sandbox, web):
    assert sandbox.exec("torpor denials", check=True).stdout == ""
    curl(sandbox, web.url(host="one.test"))
    curl(sandbox, "--noproxy", "*", web.url(host="two.test"))
    told = sandbox.exec("torpor denials", check=True).stdout
    assert f"one.test:{web.port} is refused: no egress rule" in told and "two.test is refused" in told
    listed = json.loads(sandbox.exec("torpor denials --json").stdout)
    assert {each["host"] for each in listed} == {"one.test", "two.test"}


def test_the_hosts_loopback_is_closed_until_a_rule_names_it(home, web):
    sandbox, url = Sandbox.create(), web.url(scheme="http")
    assert "private or local address" in curl(sandbox, url).stdout
    sandbox.set_egress(["*.test"])
    assert "private or local address" in curl(sandbox, "--noproxy", "*", url).stdout
    assert not web.seen
    sandbox.set_egress(["*.test", f"127.0.0.0/8:{web.port}"])
    assert curl(sandbox, url).stdout == "hello"


def test_an_address_outlives_a_pause_and_follows_a_fork(sandbox, web):
    address = sandbox.exec("getent hosts api.test", check=True).stdout.split()[0]
    assert address.startswith(("198.18.", "198.19."))
    assert sandbox.exec("getent hosts unlisted.test").exit_code == 2
    sandbox.pause(tier="disk")
    (fork,) = sandbox.fork()
    sandbox.resume()
    for each in (sandbox, fork):
        pinned = ["--noproxy", "*", "--resolve", f"api.test:{web.port}:{address}"]
        assert curl(each, *pinned, web.url()).stdout == "hello"
    sandbox.stop()
    sandbox.start()
    assert curl(sandbox, "--noproxy", "*", web.url()).stdout == "hello"


@pytest.mark.parametrize("way", WAYS)
def test_a_change_ends_the_connections_that_it_forbids(sandbox, echo, way):
    process = talker(sandbox, echo, way)
    sandbox.set_egress(["api.test", "127.0.0.1"])
    process.write("still here\n")
    read_until(process, b"still here")
    sandbox.set_egress(["other.test", "127.0.0.1"])
    assert process.wait(60).stdout.endswith("reset")


def test_a_change_reaches_a_resting_sandbox_and_outlives_a_rollback(sandbox, echo, web):
    point, process = sandbox.checkpoint(), talker(sandbox, echo, "proxied")
    sandbox.sleep(tier="disk")
    assert sandbox.set_egress([]).state == "sleeping"
    sandbox.resume()
    assert process.wait(60).stdout.endswith("reset")
    sandbox.rollback(point)
    assert curl(sandbox, web.url()).exit_code != 0
    assert not web.seen


def test_rules_are_refused_whole_and_stored_in_one_spelling(sandbox):
    for bad in ("a b", "10.0.0.0/33", "a.test:0", 5):
        with refused("invalid_rule") as caught:
            sandbox.set_egress(["fine.test", bad])
        assert repr(bad) in str(caught.value)
    with refused("invalid_rule"):
        Sandbox.create(egress=["*.*.test"])
    with refused("invalid_rule"):
        sandbox.set_egress("api.test")
    assert sandbox.info().egress == ALLOWED
    assert sandbox.set_egress(["https://Example.com/", "example.com.", "A.test\r\n"]).egress == [
        "example.com",
        "a.test",
    ]


def test_other_udp_and_ipv6_fail_at_once(sandbox):
    """Both are aimed at the sandbox's own gateway, or at nothing that the guest has a route to."""
    script = """
import socket
udp = socket.socket(type=socket.SOCK_DGRAM); udp.settimeout(30); udp.connect(("169.254.77.1", 4433))
for attempt in (lambda: (udp.send(b"x"), udp.recv(9)), lambda: socket.create_connection(("100::1", 9), 30)):
    try: attempt()
    except OSError as error: print(isinstance(error, TimeoutError))
"""
    assert sandbox.exec(["python3", "-c", script]).stdout.split() == ["False", "False"]


def test_nothing_gets_out_while_the_daemon_is_dead(home, sandbox, web):
    url = web.url(scheme="http")
    loop = f"for i in $(seq 600); do curl -sm1 {url}; curl -sm1 --noproxy '*' {url}; sleep 0.1; done"
    sandbox.spawn(loop)
    until(lambda: len(web.seen) > 2)
    home.kill_daemon()
    assert web.proceed.acquire(timeout=0.5) is False  # time for what was on its way
    count = len(web.seen)
    assert web.proceed.acquire(timeout=2) is False
    assert len(web.seen) == count
    for options in WAYS.values():
        assert curl(sandbox, *options, web.url()).stdout == "hello"


def test_the_command_line(home, sandbox):
    assert home.json("egress", sandbox.id, "A.test", "b.test:22")["egress"] == ["a.test", "b.test:22"]
    assert home.json("egress", sandbox.id, "--add", "c.test", "--remove", "a.TEST")["egress"] == [
        "b.test:22",
        "c.test",
    ]
    assert "no rule" in home.cli("egress", sandbox.id, "--remove", "x.test", check=False).stderr
    assert home.cli("egress", sandbox.id, "--none").stdout == "nothing is allowed\n"
    assert home.cli("egress", sandbox.id, "--open").stdout == "open to the internet\n"

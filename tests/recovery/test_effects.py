"""What a sandbox sends to the outside is sent at most once."""

import random
import time

import pytest
from support import homes
from support.counting import EGRESS
from support.waiting import refused, until

from torpor import Sandbox

POST = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], b'same').read().decode(), end='')"


def test_a_replay_gets_each_recorded_response_in_turn(home, sandbox, server):
    sandbox.set_recovery(intercept=["host.torpor.internal"])
    request = f"torpor request --no-blocking -d same {server.url} >> log"
    sandbox.exec(request, check=True)
    sandbox.checkpoint()
    sandbox.exec(f"{request}; {request}", check=True)
    for path in ("whole", "stream"):
        sandbox.exec(f'python3 -c "{POST}" {server.url}/{path} >> log', check=True)
    home.kill_guest(sandbox)
    sandbox.exec(request, check=True)
    assert sandbox.files.read("log").decode() == "".join(f"reply {n}\n" for n in range(1, 7))
    assert len(server.seen) == 6


def test_a_key_names_one_request(home, sandbox, server):
    def post(body):
        return sandbox.request("POST", server.url, content=body, headers={"Idempotency-Key": "k"}).text

    assert post("one") == post("one") == "reply 1\n"
    with refused("idempotency_key_reused"):
        post("two")
    sandbox.exec(f'torpor request --no-blocking -H "Idempotency-Key: $(date +%N)" -d x {server.url} > log')
    home.kill_guest(sandbox)
    assert sandbox.files.read("log") == b"reply 2\n" and server.seen == ["one", "x"]


@pytest.mark.parametrize("blocking", ["--blocking", "--no-blocking"])
def test_a_response_that_comes_after_the_guest_died_is_not_lost(home, sandbox, server, meanwhile, blocking):
    running = meanwhile(sandbox.exec, f"torpor request {blocking} -d x {server.url}/hold")
    until(lambda: server.seen and (blocking == "--no-blocking" or sandbox.info().saved))
    sandbox.resume()
    home.kill_guest(sandbox)
    until(lambda: "recovered" in [event.kind for event in sandbox.events()])
    server.release.set()
    assert running.result(60).stdout == "reply 1\n" and server.seen == ["x"]


def test_an_unknown_outcome_is_an_error_unless_the_host_honours_keys(new_home, server):
    home = new_home()
    sandbox = Sandbox.create(recover=True, egress=EGRESS)
    home.crash_at("request-sent")
    result = sandbox.exec(f"torpor request -d one {server.url}")
    assert result.exit_code and "outcome unknown" in result.stderr and server.seen == ["one"]

    home.crash_at("response-recorded")
    assert sandbox.exec(f"torpor request -d two {server.url}").stdout == "reply 2\n"

    sandbox.set_recovery(idempotent=["host.torpor.internal"])
    home.crash_at("request-sent")
    assert sandbox.exec(f"torpor request -d three {server.url}").stdout == "reply 4\n"
    assert server.seen == ["one", "two", "three", "three"] and server.keys[2] == server.keys[3] is not None
    home.crash_at("request-sent")
    assert sandbox.request("POST", server.url, content="four", idempotency_key="k").text == "reply 6\n"
    assert server.keys[4:] == ["k", "k"]


@pytest.mark.slow
def test_an_agent_loop_survives_the_death_of_its_guest_its_daemon_or_both(new_home, server, meanwhile):
    home = new_home(TORPOR_RECOVERY_CHECKPOINT_AGE="3")
    sandbox = Sandbox.create(recover=True, egress=EGRESS)
    chance, lines, kills, done = random.Random(7), 12, 6, []

    def kill(what, delay):
        time.sleep(delay)
        guests = home.keepers().values()  # this home has no pool and no other sandbox
        if what != "guest":
            home.kill_daemon()
        for guest in guests if what != "daemon" else ():
            homes.kill(guest)

    victims = ["guest", "daemon", "both"] * 3
    plan = dict(zip(chance.sample(range(lines), kills), victims, strict=False))
    for number in range(lines):
        killing = meanwhile(kill, plan[number], chance.uniform(0, 0.6)) if number in plan else None
        mode = chance.choice(["--blocking", "--no-blocking"])
        result = sandbox.exec(f"echo {number} >> log; torpor request {mode} -d {number} {server.url}")
        assert result.exit_code == 0 or "outcome unknown" in result.stderr, result.stderr
        done += [str(number)] if result.exit_code == 0 else []
        if killing:
            killing.result(60)
    assert sandbox.files.read("log").decode().split() == [str(number) for number in range(lines)]
    assert len(server.seen) == len(set(server.seen)) and set(done) <= set(server.seen)
    assert len(done) >= lines - kills
    assert "recovered" in [event.kind for event in sandbox.events()]

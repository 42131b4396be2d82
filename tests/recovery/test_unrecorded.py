"""A call that has been answered never sends its traffic again, though no response was recorded."""

import pytest
from support.counting import EGRESS
from support.waiting import until

from torpor import Sandbox

ROUTES = {"proxy": "", "tunnel": "--proxytunnel", "direct": "--noproxy '*'"}


def events(sandbox, kind):
    return [event.data for event in sandbox.events(kinds=[kind])]


@pytest.mark.parametrize("route", ROUTES)
def test_a_checkpoint_comes_before_the_answer(home, sandbox, server, route):
    sandbox.exec("echo no traffic", check=True)
    assert sandbox.info().checkpoint_id is None
    sandbox.exec(f"curl -sf {ROUTES[route]} -d x {server.url} >> log", check=True)
    head = sandbox.info().checkpoint_id
    sandbox.exec("echo quiet >> log", check=True)
    assert sandbox.info().checkpoint_id == head is not None
    home.kill_guest(sandbox)
    assert sandbox.files.read("log") == b"reply 1\nquiet\n" and server.seen == ["x"]
    assert not events(sandbox, "diverged")


def test_so_it_does_for_a_cell_and_for_a_wait_across_a_new_daemon(new_home, server):
    home = new_home()
    sandbox = Sandbox.create(recover=True, egress=EGRESS)
    sandbox.run_code(f"import urllib.request as u; reply = u.urlopen({server.url!r}, b'cell').read()")
    home.kill_guest(sandbox)
    assert sandbox.run_code("reply").text == "b'reply 1\\n'"
    process = sandbox.spawn(f"curl -sf -d spawn {server.url} > log; touch done")
    until(lambda: sandbox.files.exists("done"))
    home.kill_daemon()
    process.wait(60)
    home.wipe_processes()
    assert sandbox.files.read("log") == b"reply 2\n" and server.seen == ["cell", "spawn"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_background_process_is_refused_what_it_had_sent(home, sandbox, server, route):
    process = sandbox.spawn(f"curl -sf {ROUTES[route]} -d x {server.url}/hold")
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    assert process.wait(60).exit_code and server.seen == ["x"]
    assert len(events(sandbox, "outcome_unknown")) == 1
    assert sandbox.exec(f"curl -sf -d y {server.url}").stdout == "reply 2\n"


def test_traffic_that_nobody_waits_for_is_soon_in_a_checkpoint(home, sandbox, server):
    sandbox.spawn(f"curl -sf -d x {server.url} > log")
    until(lambda: sandbox.info().checkpoint_id, 45)
    home.kill_guest(sandbox)
    assert sandbox.files.read("log") == b"reply 1\n" and not events(sandbox, "outcome_unknown")


def test_a_direct_connection_is_not_reset_for_the_sake_of_an_answer(home, sandbox, server):
    holding = sandbox.spawn(f"curl -sf --noproxy '*' -d held {server.url}/hold")
    until(lambda: server.seen)
    sandbox.exec(
        command := f"curl -sf --retry 2 --retry-all-errors --retry-delay 1 -d x {server.url}", check=True
    )
    assert holding.info().state == "running" and sandbox.info().checkpoint_id is None
    home.kill_guest(sandbox)
    assert holding.wait(60).exit_code and server.seen == ["held", "x"]
    assert [each["command"] for each in events(sandbox, "diverged")] == [command]


def test_a_call_that_was_never_answered_runs_again_and_says_so(home, sandbox, server, meanwhile):
    running = meanwhile(sandbox.exec, f"curl -sf -d x {server.url}/hold")
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    until(lambda: len(server.seen) == 2)
    server.release.set()
    assert running.result(60).stdout == "reply 2\n"
    assert events(sandbox, "recovered")[0]["may_repeat"] == [server.url.removeprefix("http://")]


def test_a_recorded_request_that_differs_in_the_replay_is_not_sent(home, sandbox, server):
    post = "torpor request --no-blocking -d"
    sandbox.exec(f"{post} $(date +%N) {server.url} >> log", check=True)
    sandbox.exec(f"{post} x {server.url}/$(date +%N)", check=True)
    home.kill_guest(sandbox)
    assert sandbox.files.read("log") == b"reply 1\n" and len(server.seen) == 2
    assert [each["call"] for each in events(sandbox, "diverged")] == ["request", "request", "process.start"]
    assert sandbox.exec(f"{post} new {server.url}").stdout == "reply 3\n"


@pytest.mark.parametrize(
    "send", [*(f"curl -sf {each}" for each in ROUTES.values()), "torpor request --no-blocking"]
)
def test_what_failed_the_first_time_is_not_sent_by_the_replay(home, server, send):
    sandbox = Sandbox.create(recover=True, egress=["127.0.0.1:1"])
    assert sandbox.exec(f"{send} -d x {server.url}").exit_code
    sandbox.set_egress(EGRESS)
    home.kill_guest(sandbox)
    assert sandbox.exec(f"{send} -d y {server.url}").exit_code == 0 and server.seen == ["y"]


def test_a_spawned_process_does_not_send_again_because_a_call_was_waiting(home, sandbox, server, meanwhile):
    waiting = meanwhile(sandbox.exec, "touch began; until [ -e done ]; do sleep 0.05; done")
    until(lambda: sandbox.files.exists("began"))
    sandbox.spawn(f"curl -sf -d x {server.url}/hold; touch done")
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    server.release.set()
    assert waiting.result(60).exit_code == 0 and server.seen == ["x"]

"""Sandboxes that wait for a reply: asleep, or frozen in place."""

import hashlib
import itertools
import json
import statistics
import time

import pytest
from egress.servers import BLOCK
from network.setting import ALLOWED, TALKER, daemon_variables, kinds, place, read_until, talker
from support.waiting import refused, until

from torpor import Sandbox
from torpor.bench.model import Model, Reply

FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
READER = """
import json, sys, time, urllib.request
text, times = "", []
for line in urllib.request.urlopen(sys.argv[1], b"{}"):
    if line.startswith(b"data: {"):
        text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
        times.append(time.monotonic())
print(json.dumps([text, times]))
"""


def frozen_seconds(sandbox, began):
    return time.monotonic() - began - sandbox.usage().active_seconds


def test_a_blocking_request_sleeps_down_to_disk_and_the_reply_wakes_it(new_home, tmp_path, threads, web):
    new_home(**daemon_variables(tmp_path), TORPOR_MEMORY_TIER_TIME="0.2")
    sandbox = Sandbox.create(egress=ALLOWED)
    reply = threads.submit(sandbox.request, "POST", web.url("/slow"), json={"prompt": "hi"})
    until(lambda: place(sandbox) == ("sleeping", "disk"))
    web.proceed.release()
    assert (reply.result(60).status_code, reply.result().content) == (200, b"at last")
    assert place(sandbox) == ("running", None)
    assert web.seen[0].headers["Content-Type"] == "application/json"

    process = sandbox.spawn(["torpor", "request", web.url("/slow")])
    until(lambda: place(sandbox) == ("sleeping", "disk"))
    web.proceed.release()
    until(lambda: place(sandbox) == ("running", None))
    assert (process.wait(60).stdout, len(web.seen)) == ("at last", 2)


def test_a_request_that_fails_leaves_the_sandbox_running(sandbox, web):
    with refused("egress_denied"):
        sandbox.request("GET", web.url(host="unlisted.test"))
    with refused("request_timeout"):
        sandbox.request("GET", web.url("/slow"), timeout=1)
    with refused("invalid_url"):
        sandbox.request("GET", "ftp://api.test/")
    with refused("invalid_request"):
        sandbox.request("GET", web.url(), headers={"A": "b\r\nC: d"})
    with refused("body_too_large"):
        sandbox.request("GET", web.url("/blocks?count=33"))
    assert place(sandbox) == ("running", None)
    sandbox.pause()
    with refused("sandbox_paused"):
        sandbox.request("GET", web.url())


def test_terminating_a_sandbox_ends_its_request(sandbox, web, threads):
    reply = threads.submit(sandbox.request, "GET", web.url("/slow"))
    until(lambda: web.seen)
    sandbox.terminate()
    with refused("sandbox_terminated"):
        reply.result(60)


def test_a_program_that_only_waits_goes_to_idle_sleep(sandbox, web):
    process = sandbox.spawn(["python3", "-c", FETCH, web.url("/slow")])
    until(lambda: web.seen)
    sandbox.update(idle_timeout=2)
    until(lambda: sandbox.info().saved)
    web.proceed.release()
    assert process.wait(60).stdout == "at last\n"


def test_outbound_traffic_keeps_it_awake_and_a_silent_connection_does_not(sandbox, echo):
    chatter = "import time\n" + TALKER.replace(
        "link.sendall(line) for line in sys.stdin.buffer",
        "(link.sendall(b'.'), time.sleep(0.2)) for _ in range(600) if not os.path.exists('/tmp/hush')",
    )
    read_until(sandbox.spawn(["python3", "-c", chatter, str(echo.port), "proxied"]), b"..")
    sandbox.update(idle_timeout=3)
    time.sleep(6)
    assert "outbound traffic" in sandbox.info().awake_because and "slept" not in kinds(sandbox)
    sandbox.files.write("/tmp/hush", b"")
    until(lambda: sandbox.info().state == "sleeping")


def test_a_frozen_guest_falls_asleep_and_is_frozen_again_after_an_early_wake(sandbox, web):
    process = sandbox.spawn(["python3", "-c", FETCH, web.url("/slow")])
    assert is_frozen_within(sandbox, 60)
    sandbox.update(idle_timeout=1)
    until(lambda: sandbox.info().saved)
    sandbox.update(idle_timeout=None)
    assert sandbox.exec("echo awake").stdout == "awake\n"
    assert is_frozen_within(sandbox, 60)
    web.proceed.release()
    assert process.wait(60).stdout == "at last\n"
    assert "slept" in kinds(sandbox) and len(web.seen) == 1


def test_a_request_with_a_key_is_sent_once(sandbox, web):
    for _ in range(2):
        reply = sandbox.request("POST", web.url("/gzip"), blocking=False, idempotency_key="once")
        assert (reply.content, reply.headers["x-mixed"]) == (b"torpor " * 1000, "case")
    for code in ("request_timeout", "outcome_unknown"):
        with refused(code):
            sandbox.request("POST", web.url("/slow"), blocking=False, timeout=3, idempotency_key="cut")
    assert [each.path for each in web.seen] == ["/gzip", "/slow"]
    assert "slept" not in kinds(sandbox)


def test_torpor_request_takes_bodies_and_reports_failures(sandbox, web):
    piped = f"torpor request '{web.url('/blocks?count=3')}' | torpor request POST {web.url('/digest')} -d @-"
    assert sandbox.exec(piped).stdout == hashlib.sha256(BLOCK * 3).hexdigest()
    missing = sandbox.exec(["torpor", "request", "-fi", "-H", "X-Mine: 1", web.url("/missing")])
    assert (missing.exit_code, missing.stdout[:12], web.seen[-1].headers["X-Mine"]) == (
        22,
        "HTTP/1.1 404",
        "1",
    )
    denied = sandbox.exec(["torpor", "request", web.url(host="unlisted.test")])
    assert denied.exit_code == 1 and "unlisted.test" in denied.stderr


def test_a_new_daemon_wakes_those_whose_request_was_lost(home, sandbox, web):
    process = sandbox.spawn(["torpor", "request", web.url("/slow")])
    until(lambda: sandbox.info().saved)
    home.kill_daemon()
    until(lambda: place(sandbox) == ("running", None))
    assert "request_lost" in process.wait(60).stderr


def test_a_reply_waits_for_a_paused_sandbox_on_disk(sandbox, web):
    processes = [
        sandbox.spawn(["torpor", "request", "--no-blocking", web.url("/slow")]),
        sandbox.spawn(["python3", "-c", FETCH, web.url("/slow", scheme="http")]),
    ]
    until(lambda: len(web.seen) == 2)
    sandbox.pause(tier="disk")
    web.proceed.release(2)
    time.sleep(2.5)  # past the time for which the proxy lingers
    assert sandbox.update(labels={"a": "b"}).state == "paused"
    sandbox.resume()
    assert [each.wait(60).stdout.strip() for each in processes] == ["at last", "at last"]


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_proxied_tls_stream_survives_a_sleep_and_its_data_wakes_the_sandbox(sandbox, web, tier):
    stream = sandbox.spawn(["curl", "-sSN", web.url("/events")])
    read_until(stream, b"data: 1\n\n")
    assert sandbox.sleep(tier=tier).state == "sleeping"
    web.proceed.release()
    until(lambda: place(sandbox) == ("running", None))
    assert (stream.wait(60).stdout, len(web.seen)) == ("data: 1\n\ndata: 2\n\n", 1)


def test_a_direct_connection_is_reset_and_a_forks_are_too(sandbox, echo):
    direct, proxied = talker(sandbox, echo, "direct"), talker(sandbox, echo, "proxied")
    sandbox.sleep(tier="disk")
    (fork,) = sandbox.fork()
    proxied.write("again\n")
    read_until(proxied, b"again")
    assert direct.wait(60).stdout.endswith("reset")
    assert fork.process(proxied.id).wait(60).stdout.endswith("reset")
    assert len(echo.seen) == 2


def test_a_checkpoint_resets_a_direct_connection_in_the_source_and_in_its_copy(sandbox, echo):
    direct = talker(sandbox, echo, "direct")
    copy = Sandbox.create(checkpoint=sandbox.checkpoint())
    assert [each.process(direct.id).wait(60).stdout for each in (sandbox, copy)] == ["hi\nreset"] * 2


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_waiting_program_is_frozen_and_its_timers_go_on(sandbox, web, scheme):
    began = time.monotonic() - sandbox.usage().active_seconds
    ticker = "import threading, time; threading.Timer(3, print, ['tick']).start()\n"
    process = sandbox.spawn(["python3", "-u", "-c", ticker + FETCH, web.url("/slow", scheme=scheme)])
    read_until(process, b"tick")
    until(lambda: frozen_seconds(sandbox, began) > 2, every=0.2)
    assert sandbox.exec("echo awake").stdout == "awake\n"
    assert (place(sandbox), sandbox.info().saved) == (("running", None), False)
    sandbox.checkpoint()
    web.proceed.release()
    assert process.wait(60).stdout == "tick\nat last\n"
    assert not {"slept", "woke", "paused"} & set(kinds(sandbox))


def is_frozen_within(sandbox, seconds):
    before, end = sandbox.usage().frozen_seconds, time.monotonic() + seconds
    while time.monotonic() < end and sandbox.usage().frozen_seconds < before + 0.1:
        time.sleep(0.2)
    return sandbox.usage().frozen_seconds >= before + 0.1


def test_a_sandbox_overrides_the_daemons_setting(new_home, tmp_path, web):
    home = new_home(**daemon_variables(tmp_path), TORPOR_FREEZE_WAITING="false")
    sandbox = Sandbox.create(egress=ALLOWED)
    sandbox.spawn(["curl", web.url("/slow", scheme="http")])
    until(lambda: web.seen)
    assert not is_frozen_within(sandbox, 3) and sandbox.info().freeze_waiting is None
    home.cli("update", sandbox.id, "--freeze-waiting")
    assert is_frozen_within(sandbox, 60)
    assert sandbox.update(freeze_waiting=False).freeze_waiting is False
    assert not is_frozen_within(sandbox, 2) and sandbox.fork()[0].info().freeze_waiting is False


def test_a_guest_that_a_dead_daemon_left_frozen_goes_on_under_the_next(home, sandbox, web):
    sandbox.spawn(["curl", web.url("/slow", scheme="http")])
    until(lambda: is_frozen_within(sandbox, 1) and sandbox.usage().frozen_seconds > 2)
    home.kill_daemon()
    assert sandbox.exec("echo awake", timeout=60).stdout == "awake\n"


def test_a_guest_that_computes_is_not_frozen(home, web):
    sandbox = Sandbox.create(cpus=2, egress=ALLOWED)  # so that no limit on its CPU freezes it
    read_until(sandbox.spawn(["python3", "-uc", "print('go')\nwhile True: pass"], timeout=120), b"go")
    sandbox.spawn(["curl", web.url("/slow", scheme="http")])
    until(lambda: web.seen)
    assert not is_frozen_within(sandbox, 3)


def test_a_freeze_interrupts_no_system_call_and_covers_a_direct_connection(sandbox, web):
    blocked = "use IO::Socket; $| = 1; $s = IO::Socket::INET->new(Listen => 1); print 'go'; $s->accept"
    read_until(server := sandbox.spawn(["perl", "-e", blocked]), b"go")
    process = sandbox.spawn(["curl", "-sS", "--noproxy", "*", web.url("/slow", scheme="http")])
    until(lambda: web.seen)
    assert is_frozen_within(sandbox, 60) and is_frozen_within(sandbox, 60)
    web.proceed.release()
    assert (process.wait(60).stdout, server.info().state) == ("at last", "running")


@pytest.mark.parametrize("pty", [False, True])
def test_a_slow_stream_comes_whole_and_in_bursts_unless_somebody_is_at_a_terminal(home, pty):
    text = " ".join(map(str, range(60)))
    with Model(lambda request: Reply(text, rate=10)) as model:
        sandbox = Sandbox.create(egress=[model.rule])
        process = sandbox.spawn(["python3", "-c", READER, model.url], pty=pty)
        process.write("input alone does not put somebody at a terminal\n" * (not pty))
        heard, times = json.loads(process.wait(120).stdout)
    usual_gap = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    assert heard == text and (usual_gap < 0.05) is not pty

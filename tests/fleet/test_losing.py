"""Hosts that are lost or cut off, and a database and a bucket that restart."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import httpx
import pytest
from support.asking import asks, falls_asleep
from support.counter import add, start_counter
from support.counting import CountingServer
from support.fleets import ADDRESS, LEASE
from support.threads import Threads
from support.waiting import until

from torpor import Approval, AsyncSandbox, Sandbox, TorporError

pytestmark = pytest.mark.slow


def test_what_a_destroyed_host_had_goes_on_elsewhere(fleet):
    paused, asking, plain = (fleet.create_on("a") for _ in range(3))
    recovering = fleet.create_on("a", recover=True)
    (_, who), (_, saved) = start_counter(paused), start_counter(plain)
    add(paused, 41)
    paused.pause()
    plain.checkpoint("kept")
    process, approval = asks(asking, "'Deploy?' -- sh -c 'echo ran >> /tmp/runs'")
    falls_asleep(asking)
    recovering.exec("echo once >> /tmp/log", check=True)
    recovering.files.write("/tmp/big", data := os.urandom(1 << 20))

    # The host that gives it up dies too, before it has shared out the sandboxes.
    fleet["b"].home.crash_at("host-given-up")
    fleet["a"].destroy()
    assert fleet["b"].daemon.wait(120) == -signal.SIGKILL
    fleet["b"].start()
    paused, asking, plain, recovering = (
        fleet.through("b", each) for each in (paused, asking, plain, recovering)
    )
    assert paused.resume().host == "b" and add(paused, 1) == (42, who)

    Approval.get(approval.id).approve()
    assert asking.process(process.id).wait(60).exit_code == 0
    assert asking.files.read_text("/tmp/runs") == "ran\n"

    until(lambda: "recovered" in [event.kind for event in recovering.events()])
    assert recovering.files.read_text("/tmp/log") == "once\n" and recovering.files.read("/tmp/big") == data

    until(lambda: plain.info().state == "failed")
    assert "host a was lost" in plain.info().reason
    plain.rollback("kept")
    assert add(plain, 0) == (0, saved) and fleet.states(fleet["b"])["a"] == "lost"


def test_one_yes_has_one_effect_through_a_move_and_a_lost_host(fleet):
    with CountingServer(ADDRESS) as server:
        sandbox = fleet.create_on("b", recover=True, egress=[ADDRESS])
        post = f"curl -sf -d first {server.url}; until [ -e go ]; do sleep 0.1; done"
        process, approval = asks(sandbox, f"Deploy? -- sh -c '{post}; curl -sf -d last {server.url}/hold'")
        approval.approve()
        until(lambda: server.seen)
        fleet["b"].call("POST", "/hosts/b/drain")
        until(lambda: sandbox.info().host == "a")
        fleet["b"].call("DELETE", "/hosts/b/drain")
        sandbox.files.write("go", b"")
        until(lambda: len(server.seen) == 2)
        sandbox = fleet.through("b", sandbox)
        fleet["a"].lose()
        until(lambda: sandbox.events(kinds=["recovered"]))
        until(lambda: Approval.list(sandbox=sandbox) or sandbox.process(process.id).info().state == "exited")
        for again in Approval.list(sandbox=sandbox):  # unless a checkpoint came after its last request
            assert again.may_have_run
            again.deny()
        assert sandbox.process(process.id).wait(60).exit_code and server.seen == ["first", "last"]


@pytest.mark.long
def test_the_sdk_fails_over_from_a_host_that_falls_silent(fleet):
    made = fleet.create_on("a", recover=True)
    process = made.spawn("until [ -e /tmp/go ]; do sleep 0.2; done; echo went")
    fleet.use("a", "b")
    sandbox, waiting = Sandbox.get(made.id), threading.Event()

    async def wait():
        found = await (await AsyncSandbox.get(made.id)).process(process.id)
        asyncio.get_running_loop().call_later(1, waiting.set)
        return await found.wait(150)

    with Threads(1) as pool:
        result = pool.submit(asyncio.run, wait())
        assert waiting.wait(60)
        with fleet["a"].unplugged():
            sandbox.files.write("/tmp/go", "")  # on a connection that is open already
            assert result.result().stdout == "went\n" and sandbox.info().host == "b"
    until(lambda: not fleet["a"].home.keepers() and fleet["a"].is_up(), 120)


@contextlib.contextmanager
def suspended(member):
    member.daemon.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        member.daemon.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "trouble", [lambda a: a.cut_off_from(a.fleet.database.port), suspended], ids=["cut", "stopped"]
)
def test_a_host_that_was_given_up_sends_nothing_and_discards_its_copy(fleet, trouble):
    with CountingServer(ADDRESS) as server:
        sandbox = fleet.create_on("a", recover=True, egress=[ADDRESS])
        sandbox.spawn(f"for n in $(seq 300); do torpor request -X POST -d $n {server.url}/; sleep 0.3; done")
        until(lambda: len(server.seen) >= 3)
        sandbox = fleet.through("b", sandbox)
        with trouble(fleet["a"]):
            until(lambda: fleet.states(fleet["b"])["a"] == "lost")
            before = len(server.seen)
            until(lambda: len(server.seen) >= before + 3, 120)
            assert sandbox.info().host == "b" and fleet["a"].home.keepers()
        until(lambda: not fleet["a"].home.keepers() and fleet["a"].is_up(), 120)
        before = len(server.seen)
        until(lambda: len(server.seen) >= before + 2)
        sandbox.terminate()
        assert len(server.seen) == len(set(server.seen))


def test_no_request_leaves_a_host_whose_lease_has_run_out(fleet):
    """This one keeps no journal, so no transaction stands between its requests and the server."""
    with CountingServer(ADDRESS) as server:
        sandbox = fleet.create_on("a", egress=[ADDRESS])
        sandbox.spawn(f"for n in $(seq 600); do torpor request -X POST -d $n {server.url}/; sleep 0.1; done")
        until(lambda: server.seen)
        with fleet["a"].cut_off_from(fleet.database.port):
            fences = fleet["a"].log().count("cannot be renewed")
            with suspended(fleet["a"]):
                until(lambda: fleet.states(fleet["b"])["a"] == "lost")
                before = list(server.seen)
            until(lambda: fleet["a"].log().count("cannot be renewed") > fences)
            asked = {"method": "POST", "url": server.url}
            with pytest.raises(httpx.HTTPStatusError) as caught:
                fleet["a"].call("POST", f"/sandboxes/{sandbox.id}/requests", asked)
            assert "lost touch" in caught.value.response.text
        until(lambda: not fleet["a"].home.keepers() and fleet["a"].is_up(), 120)
        assert server.seen == before


def test_guests_are_frozen_while_the_lease_cannot_be_renewed(fleet):
    program = "import time\nwhile True: print(time.monotonic(), flush=True); time.sleep(0.1)"
    ticks = fleet.create_on("a").spawn(["python3", "-c", program])
    next(ticks.output())
    fleet.database.stop()
    time.sleep(LEASE + 3)
    fleet.database.start()
    time.sleep(LEASE + 1)  # for anybody who would give a host up to do so
    ticks.kill()
    moments = [float(word) for word in ticks.wait(60).stdout.split()]
    assert max(later - earlier for earlier, later in zip(moments, moments[1:], strict=False)) > 3  # noqa: RUF007
    assert all(fleet.states(fleet["a"])[name] == "up" for name in "ab")


def test_no_sandbox_is_lost_when_the_database_and_the_bucket_restart(fleet):
    sandboxes = [fleet.through(other, fleet.create_on(name)) for name, other in ("ab", "ba")]
    known, rounds, enough = [start_counter(each)[1] for each in sandboxes], [0, 0], threading.Event()

    def work(index):
        deadline = time.monotonic() + 240
        while not enough.is_set() and time.monotonic() < deadline:
            try:
                sandboxes[index].pause("disk")
                sandboxes[index].resume()
                rounds[index] += 1
            except TorporError as error:
                assert error.retryable, error

    def another_round():
        before = list(rounds)
        until(
            lambda: (
                all(now > then for now, then in zip(rounds, before, strict=True))
                or any(w.done() for w in workers)
            ),
            100,
        )

    with Threads(2) as pool:
        workers = [pool.submit(work, index) for index in range(2)]
        try:
            for service, how in ((fleet.database, signal.SIGQUIT), (fleet.bucket, signal.SIGKILL)):
                another_round()
                service.stop(how)
                service.start()
            another_round()
        finally:
            enough.set()
        for worker in workers:
            worker.result()
    for sandbox, who in zip(sandboxes, known, strict=True):
        sandbox.resume()
        assert add(sandbox, 1) == (1, who)

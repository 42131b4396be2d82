"""`--allow` and `unlisted="ask"`, against a server on loopback."""

import pytest
from egress.servers import Web
from support.asking import asks, pending
from support.waiting import until

from torpor import Approval, Sandbox

HOST = "host.torpor.internal"


@pytest.fixture
def web(tmp_path):
    (tmp_path / "hello").write_text("hello")
    with Web(folder=tmp_path) as server:
        server.target = f"{HOST}:{server.port}"
        server.fetch = f"curl -sf http://{server.target}/hello"
        yield server


def test_allow_opens_a_destination_only_while_the_command_runs(home, web):
    sandbox = Sandbox.create(egress=[])
    process, asked = asks(sandbox, f"Fetch? --allow {web.target} -- {web.fetch}")
    assert sandbox.exec(web.fetch).exit_code != 0
    asked.approve()
    assert process.wait(60).stdout == "hello"
    assert sandbox.exec(web.fetch).exit_code != 0
    assert len(web.seen) == 1


def test_allow_outlives_the_daemon_but_not_its_command_a_fork_or_its_time(new_home, web):
    home = new_home()
    sandbox = Sandbox.create(egress=[])
    line = f"Hold? --allow {web.target} -- sleep 600"
    process, asked = asks(sandbox, line)
    asked.approve()
    until(lambda: asked.refresh().delivered_at)
    home.kill_daemon()
    until(lambda: sandbox.exec(web.fetch).stdout == "hello")
    assert sandbox.fork()[0].exec(web.fetch).exit_code != 0
    process.kill()
    until(lambda: sandbox.exec(web.fetch).exit_code != 0)

    new_home("short", TORPOR_APPROVAL_ALLOW_TIME="1s")
    sandbox = Sandbox.create(egress=[])
    asked = asks(sandbox, line)[1].approve()
    until(lambda: asked.refresh().delivered_at)
    until(lambda: sandbox.exec(web.fetch).exit_code != 0)


def test_a_connection_is_held_until_a_person_decides(home, web):
    sandbox = Sandbox.create(egress=[], unlisted="ask")
    process = sandbox.spawn(web.fetch)
    asked = pending(sandbox)
    assert (asked.kind, asked.allow, web.seen) == ("connection", [web.target], [])
    asked.approve()
    assert process.wait(60).stdout == "hello"

    process = sandbox.spawn(web.fetch)
    pending(sandbox).deny()
    assert process.wait(60).exit_code != 0

    process = sandbox.spawn(f"{web.fetch} & {web.fetch} & wait")
    asked = pending(sandbox)
    sandbox.sleep(tier="disk")
    asked.approve(always=True)
    assert process.wait(60).stdout == "hellohello"
    assert (sandbox.exec(web.fetch).stdout, sandbox.info().egress[0]) == ("hello", web.target)
    assert len(Approval.list(None, sandbox)) == 3


def test_allow_once_goes_to_the_next_connection_if_the_held_one_was_cut(new_home, web):
    home = new_home()
    sandbox = Sandbox.create(egress=[], unlisted="ask")
    process = sandbox.spawn(web.fetch)
    asked = pending(sandbox)
    home.kill_daemon()
    assert process.wait(60).exit_code != 0
    asked.approve()
    assert sandbox.exec(web.fetch, timeout=60).stdout == "hello"
    sandbox.spawn(web.fetch)
    assert pending(sandbox) != asked


def test_stopping_cancels_a_held_connection(home, web):
    sandbox = Sandbox.create(egress=[], unlisted="ask")
    process = sandbox.spawn(web.fetch)
    asked = pending(sandbox)
    process.kill()
    sandbox.stop()
    assert asked.wait(60).status == "cancelled"


def test_a_guest_has_a_limited_number_pending(new_home):
    new_home(TORPOR_MAX_PENDING_APPROVALS="2")
    sandbox = Sandbox.create(egress=[], unlisted="ask")
    results = [sandbox.exec(f"torpor ask {n}? --no-wait") for n in range(3)]
    assert [result.exit_code for result in results] == [13, 13, 1]
    assert "too_many_approvals" in results[2].stderr
    assert sandbox.exec(f"curl -sf http://{HOST}:1/", timeout=60).exit_code == 22
    assert len(Approval.list(None, sandbox)) == 2

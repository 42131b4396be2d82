"""One yes has one effect, whenever the guest dies."""

import asyncio

import pytest
from support import in_process
from support.asking import pending
from support.counting import EGRESS
from support.waiting import until

from torpor import Approval, Sandbox, Secret
from torpor.errors import ConflictError
from torpor.features.approvals import rewinding
from torpor.features.processes import commands


@pytest.fixture(params=["own rule", "--allow", "secret"])
def egress_state(request, home, server):
    """A sandbox, and the start of a `torpor ask` whose command can reach the server."""
    options, allow = {"egress": EGRESS}, ""
    if request.param == "--allow":
        options, allow = {"egress": []}, f"--allow 127.0.0.1:{server.server_address[1]}"
    if request.param == "secret":
        Secret.set("one-yes", "hunter2-hunter2", hosts=["host.torpor.internal"])
        options["secrets"] = ["one-yes"]
    with Sandbox.create(recover=True, **options) as sandbox:
        yield sandbox, f"torpor ask Migrate? {allow} --"


def test_a_finished_command_stays_finished(home, egress_state, server, meanwhile):
    sandbox, ask = egress_state
    script = f"{ask} curl -sf -d $(date +%N) {server.url} >> log; touch done; sleep 600"
    sandbox.spawn(script)
    pending(sandbox).approve()
    until(lambda: sandbox.files.exists("done"))
    home.kill_guest(sandbox)
    until(lambda: sandbox.files.exists("done"))
    assert sandbox.files.read("log") == b"reply 1\n" and len(server.seen) == 1
    assert [each.status for each in Approval.list(status=None, sandbox=sandbox)] == ["approved"]


@pytest.mark.parametrize("held", [False, True], ids=["before the yes", "in mid-command"])
def test_a_command_that_is_cut_off_needs_a_second_yes(home, egress_state, server, meanwhile, held):
    """The checkpoint holds either the question, or the command just before it sends."""
    sandbox, ask = egress_state
    command = f"touch began; until [ -e go ]; do sleep 0.05; done; curl -sf -d $(date +%N) {server.url}/hold"
    running = meanwhile(sandbox.exec, f"{ask} sh -c '{command}'")
    (first := pending(sandbox)).approve()
    until(lambda: sandbox.files.exists("began"))
    if held:
        sandbox.checkpoint()
    sandbox.files.write("go", b"")
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    second = pending(sandbox)
    assert (second.may_have_run, second.previous_id, len(server.seen)) == (True, first.id, 1)
    server.release.set()
    if held:
        second.approve()
        assert running.result(60).stdout.endswith("reply 2\n") and len(server.seen) == 2
    else:
        second.deny()
        assert running.result(60).exit_code == 10 and len(server.seen) == 1


def test_a_command_that_has_sent_nothing_goes_on_from_its_checkpoint(home, sandbox, server, meanwhile):
    command = f"echo began >> log; until [ -e go ]; do sleep 0.05; done; curl -sf -d x {server.url}"
    running = meanwhile(sandbox.exec, f"torpor ask Build? -- sh -c '{command}'")
    pending(sandbox).approve()
    until(lambda: sandbox.files.exists("log"))
    sandbox.checkpoint()
    home.kill_guest(sandbox)
    sandbox.files.write("go", b"")
    assert running.result(60).stdout == "reply 1\n" and sandbox.files.read("log") == b"began\n"
    assert len(Approval.list(status=None, sandbox=sandbox)) == 1


def test_a_yes_without_a_command_is_not_given_twice(home, sandbox, server, meanwhile):
    running = meanwhile(sandbox.exec, f"torpor ask Migrate? && curl -sf -d x {server.url}/hold")
    pending(sandbox).approve()
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    second = pending(sandbox)
    assert second.may_have_run
    second.deny()
    assert running.result(60).exit_code == 10 and server.seen == ["x"]


def test_a_reboot_in_mid_command_asks_again(new_home, server):
    home = new_home()
    sandbox = Sandbox.create(recover=True, egress=EGRESS)
    sandbox.spawn(f"torpor ask Migrate? --key m -- curl -sf -d x {server.url}/hold", name="agent")
    pending(sandbox).approve()
    until(lambda: server.seen)
    home.wipe_processes()
    second = pending(sandbox)
    assert second.may_have_run and server.seen == ["x"]
    server.release.set()
    second.approve()
    assert sandbox.process("agent").wait(60).stdout == "reply 2\n"


def test_a_held_connection_is_asked_for_again(home, server, meanwhile):
    sandbox = Sandbox.create(recover=True, egress=["127.0.0.1:1"], unlisted="ask")
    running = meanwhile(
        sandbox.exec, f"curl -sf -d x http://host.torpor.internal:{server.server_address[1]}/hold"
    )
    pending(sandbox).approve()
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    second = pending(sandbox)
    assert second.may_have_run
    second.deny()
    assert running.result(60).exit_code and server.seen == ["x"]


@pytest.mark.parametrize("send", ["curl -sf", "torpor request --no-blocking"])
def test_what_follows_a_yes_from_outside_is_not_sent_twice(home, sandbox, server, meanwhile, send):
    sandbox.ask("Migrate?").approve()
    running = meanwhile(sandbox.exec, f"{send} -d $(date +%N) {server.url}/hold")
    until(lambda: server.seen)
    home.kill_guest(sandbox)
    server.release.set()
    assert running.result(60).exit_code and len(server.seen) == 1
    assert sandbox.events(kinds=["outcome_unknown"])
    assert sandbox.exec(f"{send} -d again {server.url}").stdout == "reply 2\n"


def test_a_yes_does_not_go_to_the_replay_of_a_call_that_was_told_to_wait(home, sandbox, server):
    poll = f"torpor ask Migrate? --no-wait --key m && curl -sf -d x {server.url}"
    assert sandbox.exec(poll).exit_code == 13
    pending(sandbox).approve()
    home.kill_guest(sandbox)
    assert sandbox.exec(poll).stdout == "reply 1\n" and not sandbox.events(kinds=["diverged"])


def test_a_command_that_outlasts_a_checkpoint_stays_finished(home, sandbox, server, meanwhile):
    command = f"torpor checkpoint; torpor request --no-blocking -d x {server.url}"
    running = meanwhile(sandbox.exec, f"torpor ask Migrate? -- sh -c '{command}' && touch done")
    pending(sandbox).approve()
    running.result(60)
    home.kill_guest(sandbox)
    assert sandbox.files.exists("done") and not Approval.list(sandbox=sandbox) and server.seen == ["x"]


def test_a_command_is_ended_under_an_agent_that_cannot_interrupt(shared_home, monkeypatch):
    async def too_old(*_):
        raise ConflictError("this sandbox's agent predates asks.interrupt", code="agent_too_old")

    async def main():
        async with in_process.own_host(shared_home) as (_, host):
            record = await in_process.create(host)
            for name in ("ap1", "ap12"):
                command = commands.Command(command="sleep 600 & wait", env={"TORPOR_APPROVAL": name})
                await commands.spawn(host, record, command)
            guest = host.slots.get(record.id).guest
            with monkeypatch.context() as patch:
                patch.setattr(type(guest.channel), "call", too_old)
                await rewinding._interrupt(guest, ["ap1"])
            left = "cat /proc/*/environ 2>&- | tr '\\0' '\\n' | grep TORPOR_APPROVAL | sort -u"
            assert await in_process.run(host, record, left) == "TORPOR_APPROVAL=ap12\n"

    asyncio.run(main())

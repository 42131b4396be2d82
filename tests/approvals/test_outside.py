"""sb.ask(), decisions and the command line."""

import hashlib
import json

import pytest
from support.asking import kinds
from support.threads import Threads
from support.waiting import refused, until

from torpor import Approval, AsyncApproval, AsyncSandbox, Sandbox, TorporError
from torpor.features.approvals.asking import KEPT_CHECKPOINTS
from torpor.features.approvals.guards import KEPT_OF_EACH


def test_asking_sleeps_and_a_decision_wakes(sandbox):
    sandbox.exec("printf 'DROP TABLE t;' > 0042.sql")
    asked = sandbox.ask("Apply?", action={"db": "prod"}, guard=["0042.sql"])
    info = sandbox.info()
    assert (info.state, info.saved, info.checkpoint_id) == ("sleeping", True, asked.checkpoint_id)
    assert Approval.list(status="pending") == [asked]
    found = Approval.get(asked.id)
    assert (found.sandbox_id, found.action, found.status) == (sandbox.id, {"db": "prod"}, "pending")
    assert found.read("0042.sql") == b"DROP TABLE t;"
    assert found.guards[0].sha256 == hashlib.sha256(b"DROP TABLE t;").hexdigest()
    with refused("wait_timeout"):
        found.wait(timeout=0.1)
    assert sandbox.info().state == "sleeping"

    with Threads() as pool:
        waiting = pool.submit(asked.wait, 60)
        found.approve("go ahead")
        answer = waiting.result()
    assert (answer.status, answer.comment, answer.decided_by) == ("approved", "go ahead", "local")
    assert sandbox.info().state == "running"
    assert kinds(sandbox)[-4:] == ["asked", "slept", "approved", "woke"]
    assert asked.checkpoint_id in [each.id for each in sandbox.checkpoints()]


def test_the_first_decision_wins(sandbox):
    asked = sandbox.ask("Which?")

    def decide(number):
        try:
            one = Approval.get(asked.id)
            return (one.approve if number % 2 else one.deny)(f"by {number}").status
        except TorporError as error:
            return error.code

    with Threads(8) as pool:
        outcomes = list(pool.map(decide, range(8)))
    final = asked.refresh()
    assert sorted(outcomes) == sorted([final.status, "approval_decided"] * 4)
    comment = final.comment
    sandbox.sleep()
    assert (final.approve if final.status == "approved" else final.deny)("again").comment == comment
    assert sandbox.info().state == "sleeping"
    assert kinds(sandbox).count(final.status) == 1


@pytest.mark.parametrize("change", ["echo more >> plan", "rm plan", "ln -sf /etc/passwd plan"])
def test_a_changed_file_makes_it_stale(sandbox, change):
    sandbox.exec("echo one > plan")
    asked = sandbox.ask("Apply?", guard="plan")
    sandbox.exec(change, check=True)
    assert asked.approve().status == "stale"
    assert "/home/user/plan" in asked.wait().reason
    with refused("approval_stale"):
        asked.deny()


def test_a_large_file_is_copied_in_part_and_guarded_whole(sandbox):
    sandbox.exec("head -c 3000000 /dev/zero > big")
    asked = sandbox.ask("Apply?", guard=["big"])
    assert (asked.guards[0].size, asked.guards[0].truncated) == (3000000, True)
    assert len(asked.read("big")) == KEPT_OF_EACH
    sandbox.exec("printf x | dd of=big bs=1 seek=2999999 conv=notrunc", check=True)
    assert asked.approve().status == "stale"


def test_a_paused_sandbox_stays_paused_and_its_files_are_compared_when_it_runs(sandbox):
    sandbox.exec("echo one > plan")
    asked = sandbox.ask("Apply?", guard=["plan"])
    sandbox.exec("echo two > plan")
    sandbox.pause()
    asked.approve()
    assert sandbox.info().state == "paused"
    with refused("wait_timeout"):
        asked.wait(0.2)
    sandbox.resume()
    assert asked.wait(60).status == "stale"


def test_an_expiry_wakes_it(sandbox):
    asked = sandbox.ask("Soon?", expires_in=0.5)
    assert asked.wait(60).status == "expired"
    until(lambda: sandbox.info().state == "running")
    with refused("approval_expired"):
        asked.approve()


def test_terminating_cancels_and_a_fork_inherits_nothing(sandbox):
    asked = sandbox.ask("Ever?")
    assert Approval.list(None, sandbox.fork()[0]) == []
    sandbox.terminate()
    assert asked.wait(60).status == "cancelled"
    with refused("approval_cancelled"):
        asked.approve()


def test_bad_input_changes_nothing(sandbox):
    sandbox.exec("mkfifo pipe; truncate -s 300M huge", check=True)
    for code, arguments in [
        ("guard_not_found", {"guard": ["missing.sql"]}),
        ("guard_not_found", {"guard": ["/tmp"]}),
        ("guard_not_found", {"guard": ["pipe"]}),
        ("guard_too_large", {"guard": ["huge"]}),
        ("too_many_guards", {"guard": [str(n) for n in range(33)]}),
        ("question_too_large", {"question": "x" * 100_000}),
        ("invalid_question", {"question": " "}),
        ("invalid_question", {"question": "a\0b"}),
        ("action_too_large", {"action": {"x": "y" * 70_000}}),
        ("invalid_duration", {"expires_in": 0}),
    ]:
        with refused(code):
            sandbox.ask(**{"question": "Fine?", **arguments})
    assert (sandbox.info().state, Approval.list(None, sandbox), sandbox.checkpoints()) == ("running", [], [])
    with refused("approval_not_found"):
        Approval.get("../nonsense")
    asked = sandbox.ask("Fine?")
    with refused("comment_too_large"):
        asked.approve("x" * 9000)
    with refused("invalid_argument"):
        asked.approve(always=True)
    assert asked.refresh().status == "pending"


def test_a_repeated_idempotency_key_asks_once(sandbox):
    assert sandbox.ask("Once?", idempotency_key=sandbox.id) == sandbox.ask(
        "Once?", idempotency_key=sandbox.id
    )
    assert len(Approval.list(sandbox=sandbox)) == 1


def test_only_the_latest_checkpoints_are_kept(sandbox):
    made = [sandbox.ask(f"{n}?").approve().checkpoint_id for n in range(KEPT_CHECKPOINTS + 2)]
    assert [each.id for each in sandbox.checkpoints()] == made[-KEPT_CHECKPOINTS:]


async def test_the_asynchronous_form(home):
    async with await AsyncSandbox.create() as sandbox:
        asked = await sandbox.ask("Async?")
        assert await AsyncApproval.list() == [asked]
        await (await AsyncApproval.get(asked.id)).deny("no")
        assert (await asked.wait(60)).comment == "no"


def test_the_command_line(home, sandbox):
    sandbox.exec(r"printf 'a\033[2Jb\r\n' > plan")
    first, second = sandbox.ask("Clear\x1b[2J?", guard=["plan"]), sandbox.ask("Two?")
    assert [each["id"] for each in home.json("approvals")] == [first.id, second.id]
    shown = home.cli("approvals").stdout + home.cli("approvals", first.id).stdout
    assert "a\\x1b[2Jb\n" in shown and "\x1b" not in shown
    assert home.json("approve", first.id, "--comment", "yes")["comment"] == "yes"
    assert home.cli("deny", second.id).stdout == f"{second.id} denied\n"
    late = home.cli("approve", second.id, "--json", check=False)
    assert (late.returncode, json.loads(late.stdout)["error"]["code"]) == (1, "approval_decided")


def test_questions_that_lapse_are_limited_too(new_home):
    new_home(TORPOR_MAX_PENDING_APPROVALS="1")
    sandbox = Sandbox.create()
    sandbox.exec("for n in $(seq 10); do torpor ask Now? --expires-in 1ms; done")
    assert [each.status for each in Approval.list(None)] == ["expired"] * 10
    with refused("too_many_approvals"):
        sandbox.ask("Again?")

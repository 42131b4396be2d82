"""What a reviewer is given: exact actions, whole files and the changed files."""

import json

import httpx
import pytest
from support.asking import asks, kinds
from support.waiting import refused

from torpor import Approval, wire
from torpor.features.approvals.asks import Ask
from torpor.features.approvals.webhook_messages import slack_body

EXACT = '{"id": 1234567890123456789, "sum": 0.10000000000000000001, "n": [1.10, 1E2, -0], "n": "é"}'


@pytest.fixture
def api(home):
    transport = httpx.HTTPTransport(uds=str(home.path / wire.SOCKET))
    with httpx.Client(transport=transport, base_url="http://x/v1", timeout=120) as client:
        yield client


def test_an_action_keeps_its_numbers_from_inside_and_from_outside(home, sandbox, api):
    def post(action):
        body = f'{{"question": "Pay?", "action": {action}}}'
        headers = {"content-type": "application/json"}
        return api.post(f"/sandboxes/{sandbox.id}/approvals", content=body, headers=headers).json()

    _, asked = asks(sandbox, f"Pay? --action '{EXACT.replace(' ', '')}'")
    assert (asked.action_text, asked.action["id"]) == (EXACT, 1234567890123456789)
    assert EXACT in home.cli("approvals", asked.id).stdout
    for action in (EXACT, "123456789012345678901234567890", "1.0", "false", '"7"'):
        found = Approval.get(post(action)["id"])
        assert (found.action_text, repr(found.action)) == (action, repr(json.loads(action)))
    for wrong in ("1e999", '{"a": NaN, "a": 1}', '{"a": "\\ud800", "a": 1}'):
        assert post(wrong)["error"]["code"] == "invalid_action"


def test_a_key_is_bound_to_the_exact_action():
    def binding(**action):
        return Ask(question="Pay?", **action).binding()

    assert binding(action_text="0.10000000000000000001") != binding(action_text="0.1")
    assert binding(action_text='{"b":1,"a":2}') == binding(action={"a": 2, "b": 1})  # as older guests ask


def test_slack_shows_hidden_characters_the_action_and_where_it_cuts():
    fields = dict.fromkeys(("decided_by", "note", "comment", "url")) | {
        "status": "pending",
        "sandbox_id": "sb",
    }
    fields |= {"question": "One\ntwo\u202e\u3164?", "command": ["x" * 3000], "action_text": EXACT}
    question, command, action = (block["text"]["text"] for block in slack_body(fields)["blocks"])
    assert (question, action) == ("Sandbox sb asks: One\ntwo\\u202e\\u3164?", EXACT)
    assert command.endswith("… (cut short)")


def test_the_command_line_says_when_a_comment_came_too_late(home, sandbox):
    asked = sandbox.ask("Go?").approve("first")
    assert "not passed on" in home.cli("approve", asked.id, "-m", "second").stderr
    assert home.cli("approve", asked.id, "-m", "first").stderr == ""


def test_changes_count_from_the_image_and_then_from_the_previous_question(sandbox, api):
    def changes(asked):
        found = api.get(f"/approvals/{asked.id}/changes").raise_for_status().json()
        return found["since"] and found["since"]["id"], [each["path"] for each in found["items"]]

    sandbox.files.write("one", "1")
    first = sandbox.ask("One?").approve()
    sandbox.files.write("two", "2")
    sandbox.pause()  # its checkpoint is no landmark
    sandbox.resume()
    second = sandbox.ask("Two?")
    sandbox.files.write("later", "3")
    sandbox.sleep()
    assert changes(first) == (None, ["/home/user/one"])
    assert changes(second) == (first.checkpoint_id, ["/home/user/two"])
    assert kinds(sandbox)[-1] == "slept"


def test_a_large_file_is_read_whole_only_as_it_was_asked(sandbox):
    sandbox.files.write("big", content := b"x" * (1 << 20) + b"the end")
    sandbox.exec("torpor ask Now? --guard big --guard ~/big --no-wait --key k")
    (live,) = Approval.list(sandbox=sandbox)
    assert (live.read("big"), live.read("big", whole=True)) == (content[: 1 << 20], content)
    saved = sandbox.ask("Later?", guard=["big", "/home/user/big"])
    sandbox.files.write("big", content.upper())
    assert saved.read("big", whole=True) == content
    with refused("guard_unavailable"):
        live.read("big", whole=True)

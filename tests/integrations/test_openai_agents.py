import re
import subprocess
from pathlib import Path

import pytest
from support.frameworks import FRAMEWORKS, offline, passed_cases
from support.waiting import until

from torpor import Approval, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PAGE = Path(__file__).parents[2] / "docs/openai-agents.md"
# A model that starts a shell, asks to deploy, and then asks the shell what it remembers.
MODEL = r"""
import re
from agents.models.multi_provider import MultiProvider
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

def respond(call):
    outputs = [each["output"] for each in call.input if each.get("type") == "function_call_output"]
    if len(outputs) == 0:
        shell = "secret=$((6 * 7)); read -r word; echo $word $secret $(cat d*)"
        name, arguments = "exec_command", {"cmd": shell, "tty": True, "yield_time_ms": 0}
    elif len(outputs) == 1:
        name, arguments = "exec_command", {"cmd": "echo once >> deployed", "yield_time_ms": 30000}
    elif len(outputs) == 2:
        session = int(re.search(r"session ID (\d+)", outputs[0])[1])
        name, arguments = "write_stdin", {"session_id": session, "chars": "still\n", "yield_time_ms": 30000}
    else:
        return [assistant_message(outputs[-1])]
    return [function_call(name, arguments, call_id=f"call_{len(outputs)}")]

MultiProvider.get_model = lambda *_: ScriptedModel([ModelStep.respond(respond)])
"""


@pytest.fixture
def env(home, tmp_path):
    with offline(tmp_path) as env:
        yield env


def test_the_example_asks_sleeps_to_disk_restarts_and_goes_on(env, tmp_path):
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1]
    programs = []

    def start(output):
        with output.open("w") as file:
            command = [FRAMEWORKS / "python", "-c", MODEL + example]
            programs.append(subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file))
        until(lambda: output.read_text().endswith("\n") or programs[-1].poll() is not None, 120)
        return output.read_text().strip()

    before = set(Approval.list())
    try:
        link = start(tmp_path / "first")
        [approval] = set(Approval.list()) - before
        assert approval.url == link
        assert approval.action == {
            "agent": "builder",
            "type": "function_call",
            "name": "exec_command",
            "arguments": '{"cmd":"echo once >> deployed","yield_time_ms":30000}',
            "call_id": "call_1",
        }
        assert "echo once >> deployed" in approval.question
        sandbox = Sandbox.get(approval.sandbox_id)
        assert (sandbox.last_info.state, sandbox.last_info.expires_at) == ("sleeping", None)
        sandbox.sleep(tier="disk")
        programs[0].kill()

        assert start(tmp_path / "second") == link
        assert (sandbox.info().state, sandbox.last_info.tier) == ("sleeping", "disk")
        approval.approve()
        assert programs[1].wait(120) == 0
    finally:
        for program in programs:
            program.kill()
            program.wait()
    assert "still 42 once\n" in (tmp_path / "second").read_text()
    assert Approval.list(None, sandbox) == [approval]
    assert sandbox.info().state == "sleeping" and sandbox.last_info.expires_at is not None


def test_the_cases(home, tmp_path):
    assert passed_cases("openai_agents_cases.py", tmp_path)

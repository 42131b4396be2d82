"""The programs in examples/, run as their readers would run them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.asking import pending
from support.waiting import until

from torpor import Approval, Sandbox

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("verb", "columns"), [("approve", "name, email"), ("deny", "name, fax")])
def test_the_migration(home, verb, columns):
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "migration.py"], stdout=subprocess.PIPE, text=True
    ) as program:
        try:
            (asked,) = until(Approval.list)
            assert Sandbox.get(asked.sandbox_id).info().state == "sleeping"
            assert b"DROP COLUMN fax" in asked.read("0042.sql")
            home.cli(verb, asked.id, "-m", "seen")
            printed = program.communicate(timeout=120)[0]
        finally:
            program.kill()
    assert asked.url in printed
    assert printed.endswith(f"The reviewer said: seen\nColumns: {columns}\n")


def test_the_permission_hook(sandbox):
    sandbox.files.upload(EXAMPLES / "permission_hook.py", "hook.py")

    def hook(command):
        sandbox.files.write("call", json.dumps({"tool_name": "Bash", "tool_input": {"command": command}}))
        return sandbox.spawn("python3 hook.py < call")

    assert (hook("ls -l src").wait(60).exit_code, Approval.list(None, sandbox)) == (0, [])
    process = hook("ls; git push --force")
    assert pending(sandbox).deny("open a pull request").action == {"command": "ls; git push --force"}
    assert (process.wait(60).exit_code, process.wait().stderr) == (2, "Not approved: open a pull request\n")
    process = hook("make deploy")
    pending(sandbox).approve()
    assert process.wait(60).exit_code == 0
    assert sandbox.exec("echo nonsense | python3 hook.py").exit_code == 2


def test_three_fixes(home):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "three_fixes.py"], text=True, timeout=240)
    assert printed.splitlines() == [
        "Before: exit code 1",
        "  take the lower one: fails",
        "  average the middle two: passes",
        "  average the ends: fails",
        "After promoting the winner: exit code 0",
    ]

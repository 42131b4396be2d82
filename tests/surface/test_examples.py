"""The manual's examples. Those that need no internet are run, and the rest must at least fit the product."""

import ast
import inspect
import os
import re
import subprocess
import sys
import textwrap

import pytest
import typer
from support.generated import ROOT
from support.homes import Home

import torpor
from torpor import Sandbox, plugins
from torpor.cli.app import app

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
EXAMPLES = {
    (name, number): code
    for name, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}
GIVEN = "import httpx, os, threading\nfrom torpor import *\nsb = Sandbox.create()\n"
MAKE = "sb.exec('printf \"#!/bin/sh\\ntouch built\" > /usr/bin/make; chmod +x /usr/bin/make', user='root')\n"
APPROVE = """
def approve():
    while not (pending := Approval.list(status="pending")):
        threading.Event().wait(0.1)
    pending[0].approve()
threading.Thread(target=approve, daemon=True).start()
"""
# What each example takes for granted, and what holds after it.
RUN = {
    ("README.md", 0): (None, ""),
    ("lifecycle.md", 0): (None, ""),
    ("volumes.md", 0): (None, "assert [each.name for each in Volume.list()] == ['data']"),
    ("approvals.md", 0): (
        f"sb.files.write('0042.sql', '')\n{APPROVE}",
        "assert sb.info().state == 'running'",
    ),
    ("code.md", 0): ("", "assert (ran.text, ran.stdout) == ('42', 'hi\\n')"),
    ("code.md", 1): ("", "assert sb.run_code('echo $name $PWD', language='bash').stdout == 'world /tmp\\n'"),
    ("code.md", 2): ("", "assert sb.run_code('y').error"),
    ("files.md", 0): (f"os.makedirs('project/dist')\n{MAKE}", "assert change.path.endswith('/built')"),
    ("groups.md", 0): (None, "assert prices == ('10', '12') and not Group.list()"),
    ("limits.md", 0): ("", "assert sb.info().memory_mb == 2048"),
    ("listeners.md", 0): ("", "assert sb.listeners() == []"),
    ("network.md", 0): ("", "assert len(sb.info().egress) == 4"),
    ("processes.md", 0): (
        f"sb.files.write('app/a', '')\nsb.files.write('agent.py', 'print(input())')\n{MAKE}",
        "assert r.exit_code == 0 and p.wait().stdout == 'a line\\n'",
    ),
    ("programs.md", 0): ("", "assert shell.wait().stdout == '42\\n'"),
    ("sleep.md", 0): ("", "assert sb.info().state == 'running'"),
    ("usage.md", 1): ("", "assert sb.usage().active_seconds > 0"),
}
ONLY_INSIDE = {path.stem for path in (ROOT / "src/torpor/guest/commands").glob("*.py")}


@pytest.fixture(scope="module")
def own_home(shared_home):
    with Home(like=shared_home) as home:
        yield home


@pytest.mark.parametrize(("page", "number"), RUN)
def test_it_runs(own_home, tmp_path, page, number):
    before, after = RUN[page, number]
    program = ("" if before is None else GIVEN + before) + EXAMPLES[page, number] + after
    try:
        assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=200).returncode == 0
    finally:
        for sandbox in Sandbox.list():
            sandbox.terminate()


@pytest.mark.parametrize(("outcome", "exit_code"), [("pass", 0), ("self.fail()", 1)])
def test_the_steps_of_the_workflow(own_home, tmp_path, outcome, exit_code):
    _, test, remove = map(
        textwrap.dedent, re.findall(r"run: \|\n((?: {10}.*\n)+)", PAGES["github-actions.md"])
    )
    case = f"import unittest\nclass T(unittest.TestCase):\n    def test(self): {outcome}\n"
    (tmp_path / "test_it.py").write_text(case)
    env = os.environ | {"BOX": "ci-1-1", "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    options = {
        "cwd": tmp_path,
        "env": env,
        "stdin": subprocess.DEVNULL,
        "capture_output": True,
        "timeout": 120,
    }
    tested, removed = (subprocess.run(["bash", "-ec", step], **options) for step in (test, remove))
    assert b"Ran 1 test" in tested.stderr
    assert (tested.returncode, removed.returncode, Sandbox.list()) == (exit_code, 0, [])


def _owner(node):
    """The class whose method is being called, where the manual's names make that plain."""
    if isinstance(node, ast.Name):
        return (
            Sandbox if node.id == "sb" else getattr(torpor, node.id, None) if node.id[0].isupper() else None
        )
    chained = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return torpor.Image if chained and _owner(node.func.value) is torpor.Image else None


def test_calls_exist_with_these_arguments():
    nodes = [node for code in EXAMPLES.values() for node in ast.walk(ast.parse(code))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]
    known = [(owner, call) for call in calls if (owner := _owner(call.func.value))]
    assert len(known) > 50
    for owner, call in known:
        inspect.signature(getattr(owner, call.func.attr)).bind_partial(
            **{each.arg: 0 for each in call.keywords}
        )


def test_commands_exist_with_these_options():
    plugins.modules("torpor.cli.commands")
    root, unknown = typer.main.get_command(app), []
    lines = [
        line for text in PAGES.values() for line in re.findall(r"(?m)(?:^ *|`)torpor ([a-z][^`#|\n]*)", text)
    ]
    assert len(lines) > 100
    for line in lines:
        command, words = root, line.partition(" -- ")[0].partition("  ")[0].split()
        if words[0] in ONLY_INSIDE:
            continue
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        inner = getattr(command, "commands", {}).values()  # a group may have a default command
        options = {o for each in (command, *inner) for p in each.params for o in (*p.opts, *p.secondary_opts)}
        if command is root or {word for word in words if re.fullmatch("--[a-z-]+", word)} - options - {
            "--help"
        }:
            unknown.append(line)
    assert unknown == []

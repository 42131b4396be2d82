"""The installed SDK in Jedi, IPython, Pyright and mypy: completion, hover, signatures and strict checks."""

import contextlib
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import jedi
import pytest
from support import blocking_sdk, generated

import torpor
from torpor.records import approvals
from torpor.records.sandboxes import State, Tier
from torpor.sdk.approvals import ApprovalStatus
from torpor.sdk.sandbox import CreateOptions

# An expression, as blocking and as asynchronous code where they differ, and the class of its value.
VALUES = {
    "sb": "Sandbox",
    "{await_}Sandbox.get('a')": "Sandbox",
    "({await_}Sandbox.list())[0]": "Sandbox",
    "({await_}sb.fork())[0]": "Sandbox",
    "{await_}Sandbox.import_('a')": "Sandbox",
    "sb.last_info": "SandboxInfo",
    "({await_}sb.spawn('a')).last_info": "ProcessInfo",
    "sb.files": "Files",
    "sb.files.watch()": "Watch",
    "{await_}sb.spawn('a')": "Process",
    "{await_}sb.checkpoint()": "Checkpoint",
    "{await_}sb.create_context()": "Context",
    "{await_}sb.listener(80)": "Listener",
    "{await_}sb.ask('a')": "Approval",
    "Image.base().pip('a')": "Image",
    "{await_}Secret.get('a')": "Secret",
    "{await_}Volume.create('a')": "Volume",
    "{await_}sb.exec('a')": "Result",
    "{await_}sb.pause()": "SandboxInfo",
    "{await_}sb.run_code('a')": "Execution",
    "({await_}sb.events())[0]": "Event",
    "({await_}sb.files.list())[0]": "FileInfo",
}

RIGHT = """\
import datetime
import torpor
from torpor import AsyncProcess, AsyncSandbox, Checkpoint, Image, Process, Sandbox, Secret, Volume

def f(p: Process, saved: Checkpoint) -> int:
    for chunk in p.output():
        print(chunk.data.decode(), saved.id)
    return p.wait(datetime.timedelta(seconds=1)).exit_code

def blocking(secret: Secret, volume: Volume) -> str:
    with Sandbox.create(Image.base().apt("git"), secrets=[secret, "b"], volumes={"/a": volume}) as sb:
        f(sb.spawn(["sleep", "1"]), sb.checkpoint())
        sb.pause(tier="disk")
        sb.set_egress([], sb.info().unlisted)
        print(len(sb.events(kinds="paused")), next(sb.events(follow=True)).kind)
        with sb.files.watch() as changes:
            print(next(changes).path)
    Sandbox.create_service("serve", [80], image="base", memory_mb=512).listeners()
    secret.delete()
    Secret.delete("b")
    try:
        return sb.exec("false", check=True).stdout
    except torpor.CommandError as error:
        return error.result.stderr + error.code

async def awaited(saved: Checkpoint) -> AsyncProcess:
    async with await AsyncSandbox.create(checkpoint=saved) as sb:
        async for event in sb.events(follow=True):
            print(event.kind, len(await sb.events()))
        async for chunk in (process := await sb.spawn("a")).output():
            print(chunk.offset)
        return process
"""
WRONG = """\
import torpor
async def g(sb: torpor.Sandbox, other: torpor.AsyncSandbox) -> None:
    sb.pause(tier="dsik")
    await other.pause(tier="dsik")
    torpor.Sandbox.create(image=3)
    await torpor.AsyncSandbox.create(image=3)
    torpor.Sandbx
    torpor.Sandbox.create_service("a", memory="1G")
    sb.events(kind="paused")
    sb.exec("a").stdot
    await sb.exec("a")
    other.exec("a").stdout
    sb.rollback(sb)
"""
WRONG_LINES = set(range(3, WRONG.count("\n") + 1))


def program(prefix, *lines):
    """A program in which `sb` is a sandbox, and whose last lines are these."""
    names = ", ".join(f"{prefix}{each} as {each}" for each in ("Image", "Sandbox", "Secret", "Volume"))
    body = "\n    ".join(["sb = {await_}Sandbox.create()", *lines]).format(await_=prefix and "await ")
    return f"from torpor import {names}\nasync def main() -> None:\n    {body}"


def class_of(prefix, expression):
    return getattr(torpor, prefix + VALUES[expression], None) or getattr(torpor, VALUES[expression])


def members(kind):
    return {name for name in (*dir(kind), *generated.fields(kind)) if not name.startswith("_")}


def first_line(thing):
    return inspect.getdoc(thing).splitlines()[0]


def test_the_blocking_classes_are_up_to_date():
    assert blocking_sdk.source() == blocking_sdk.TARGET.read_text(), "run scripts/generate"


@pytest.mark.parametrize("name", [*blocking_sdk.CLASSES, "Watch"])
def test_twins_have_the_same_calls_and_fields(name):
    blocking, twin = getattr(torpor, name), getattr(torpor, f"Async{name}")
    assert members(blocking) == members(twin)
    for call, function in inspect.getmembers(blocking, inspect.isroutine):
        if not call.startswith("_"):
            assert inspect.signature(function).parameters == inspect.signature(getattr(twin, call)).parameters


def test_create_service_is_typed_with_every_option_of_create():
    options = list(inspect.signature(torpor.Sandbox.create).parameters)
    options.remove("ports")  # it has its own
    assert list(CreateOptions.__annotations__) == options


def test_the_literals_are_the_servers_values():
    for literal, enum in ((torpor.State, State), (torpor.Tier, Tier), (ApprovalStatus, approvals.Status)):
        assert set(typing.get_args(literal)) == set(enum)


def test_every_public_class_call_and_field_has_a_docstring():
    missing = []
    for kind in filter(inspect.isclass, (getattr(torpor, name) for name in torpor.__all__)):
        texts = {"": generated.own_docstring(kind)}
        if not issubclass(kind, Exception):
            texts |= {name: getattr(kind, name, None).__doc__ for name in members(kind)} | generated.fields(
                kind
            )
        missing += [f"{kind.__name__}.{name}" for name, text in texts.items() if not text]
    assert missing == []


@pytest.fixture(scope="module")
def in_jedi(client_python, tmp_path_factory):
    environment = jedi.create_environment(str(client_python), safe=False, env_vars={})
    project = jedi.Project(tmp_path_factory.mktemp("jedi"))
    return lambda source: jedi.Script(source, environment=environment, project=project)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "Async"], ids=["blocking", "async"])
@pytest.mark.long
def test_jedi(in_jedi, installed, prefix):
    for expression in VALUES:
        offered = {each.name for each in in_jedi(program(prefix, f"({expression}).")).complete()}
        assert {name for name in offered if name[0] != "_"} == members(class_of(prefix, expression)), (
            expression
        )
    (call,) = in_jedi(program(prefix, "sb.pause")).help()
    assert call.module_path.resolve().is_relative_to(installed)
    assert first_line(torpor.Sandbox.pause) in call.docstring()
    (field,) = in_jedi(program(prefix, "({await_}sb.info()).cpus")).help()
    assert field.docstring() == generated.fields(torpor.SandboxInfo)["cpus"]
    (signature,) = in_jedi(program(prefix, "sb.pause(")).get_signatures()
    assert [each.name for each in signature.params] == ["tier", "wait", "idempotency_key"]


IN_IPYTHON = """
import asyncio, json, sys, torpor
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
_, name, *texts = sys.argv
live = {"sb": torpor.Sandbox.get(name), "other": asyncio.run(torpor.AsyncSandbox.get(name)), "torpor": torpor}
shell = InteractiveShell(user_ns=live)
with provisionalcompleter():
    offered = {text: [each.text for each in shell.Completer.completions(text, len(text))] for text in texts}
print(json.dumps([offered, shell.object_inspect("sb.pause")]))
"""


@pytest.mark.slow
@pytest.mark.long
def test_ipython_completes_on_live_objects(installed, sandbox, tmp_path):
    expected = {
        "sb.": torpor.Sandbox,
        "sb.files.": torpor.Files,
        "sb.exec('a').": torpor.Result,
        "sb.spawn('a').": torpor.Process,
        "torpor.Sandbox.create().": torpor.Sandbox,
        "other.": torpor.AsyncSandbox,
        "other.files.": torpor.AsyncFiles,
    }
    env = os.environ | {"PYTHONPATH": str(installed), "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", IN_IPYTHON, sandbox.id, *expected]
    offered, shown = json.loads(subprocess.check_output(command, env=env, cwd=tmp_path))
    for text, kind in expected.items():
        assert {each.rpartition(".")[2] for each in offered[text]} >= members(kind), text
    assert "tier" in shown["definition"] and first_line(torpor.Sandbox.pause) in shown["docstring"]


@pytest.mark.slow
def test_mypy(client_python, tmp_path):
    sources = {"right": RIGHT, "wrong": WRONG}
    for prefix in ("", "Async"):
        sources[f"shown{prefix}"] = program(
            prefix, *(f"reveal_type({each})" for each in (*VALUES, "sb.pause"))
        )
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    options = ["--strict", "--config-file=", "--output=json", f"--python-executable={client_python}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "."], cwd=tmp_path, capture_output=True, env={}
    )
    found = [json.loads(line) for line in done.stdout.splitlines()]
    errors = {(each["file"], each["line"]) for each in found if each["severity"] == "error"}
    assert errors == {("wrong.py", line) for line in WRONG_LINES}, done
    for prefix in ("", "Async"):
        *types, signature = (each["message"] for each in found if each["file"] == f"shown{prefix}.py")
        assert [re.search(r'(\w+)"$', each)[1] for each in types] == [
            class_of(prefix, each).__name__ for each in VALUES
        ]
        assert re.search(r"\(tier: .*'disk'.*, wait: .*SandboxInfo", signature)


def pyright(command):
    tools = Path(os.environ["TORPOR_TEST_TOOLS"])
    return [tools / "conda/bin/node", tools / "pyright/node_modules/.bin" / command]


@pytest.fixture
def pyright_project(client_python, tmp_path):
    environment = client_python.parents[1]
    settings = {"typeCheckingMode": "strict", "venvPath": str(environment.parent), "venv": environment.name}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.slow
def test_pyright_checks(pyright_project):
    (pyright_project / "right.py").write_text(RIGHT)
    (pyright_project / "wrong.py").write_text(WRONG)
    done = subprocess.run([*pyright("pyright"), "--outputjson"], cwd=pyright_project, capture_output=True)
    found = json.loads(done.stdout)["generalDiagnostics"]
    errors = {(Path(each["file"]).name, each["range"]["start"]["line"] + 1) for each in found}
    assert errors == {("wrong.py", line) for line in WRONG_LINES}, found


@contextlib.contextmanager
def language_server(folder):
    """Yields a function that opens a program in Pyright, and asks about the position at its end."""
    numbers = itertools.count()
    command = [*pyright("pyright-langserver"), "--stdio"]

    def send(method, params, **fields):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **fields}).encode()
        server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        server.stdin.flush()

    def request(method, params):
        send(method, params, id=(number := next(numbers)))
        for _ in range(1000):
            length = int(server.stdout.readline().removeprefix(b"Content-Length:"))
            message = json.loads(server.stdout.read(length + 2))
            if message.get("id") == number and "method" not in message:
                return message["result"]
        raise AssertionError(f"no reply to {method}")

    def ask(method, source):
        document = {"uri": (folder / f"program{next(numbers)}.py").as_uri()}
        send(
            "textDocument/didOpen",
            {"textDocument": {**document, "languageId": "python", "version": 1, "text": source}},
        )
        lines = source.splitlines()
        position = {"line": len(lines) - 1, "character": len(lines[-1])}
        return request(f"textDocument/{method}", {"textDocument": document, "position": position})

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder) as server:
        try:
            workspace = [{"uri": folder.as_uri(), "name": "project"}]
            request(
                "initialize", {"processId": os.getpid(), "capabilities": {}, "workspaceFolders": workspace}
            )
            send("initialized", {})
            send("workspace/didChangeConfiguration", {"settings": {}})
            yield ask
        finally:
            server.kill()


@pytest.mark.slow
def test_pyright_in_an_editor(pyright_project):
    with language_server(pyright_project) as ask:
        for prefix in ("", "Async"):
            for expression in VALUES:
                offered = {
                    each["label"] for each in ask("completion", program(prefix, f"({expression})."))["items"]
                }
                assert {name for name in offered if name[0] != "_"} == members(
                    class_of(prefix, expression)
                ), expression
            assert (
                first_line(torpor.Sandbox.pause)
                in ask("hover", program(prefix, "sb.pause"))["contents"]["value"]
            )
            field = ask("hover", program(prefix, "({await_}sb.info()).cpus"))["contents"]["value"]
            assert generated.fields(torpor.SandboxInfo)["cpus"] in field
            (signature,) = ask("signatureHelp", program(prefix, "sb.pause("))["signatures"]
            assert re.match(
                r"\(tier: .*, wait: bool = True, \*, idempotency_key: .*SandboxInfo", signature["label"]
            )

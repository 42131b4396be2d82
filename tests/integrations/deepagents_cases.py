"""What test_deepagents.py runs in the frameworks' environment: LangChain's suite, and cases of our own."""

import re
from pathlib import Path

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests as Standard

from torpor import InvalidError, Sandbox, TorporError
from torpor.integrations.deepagents import TorporSandbox


@pytest.fixture(scope="module")
def backend():
    with Sandbox.create() as sandbox:
        yield TorporSandbox(sandbox)


class TestStandard(Standard):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, backend):
        return backend


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_the_example(capsys):
    program = "open('/home/user/hello.py', 'a').write('# it ran')\n"
    calls = [
        {"id": "1", "name": "write_file", "args": {"file_path": "/home/user/hello.py", "content": program}},
        {"id": "2", "name": "execute", "args": {"command": "python3 hello.py"}},
    ]
    model = ScriptedModel(messages=iter([*(AIMessage("", tool_calls=[each]) for each in calls), "Done."]))
    page = (Path(__file__).parents[2] / "docs/deepagents.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {"model": model})
    assert capsys.readouterr().out == f"{program}# it ran\n"


def test_a_write_replaces_and_a_glob_gives_whole_paths_of_files(backend):
    for text in ("first", "second"):
        assert backend.write("/tmp/tree/a/b.txt", text).error is None
    assert backend.read("/tmp/tree/a/b.txt").file_data["content"] == "second"
    assert [each["path"] for each in backend.glob("*", "/tmp/tree").matches] == ["/tmp/tree/a/b.txt"]
    assert [each["text"] for each in backend.grep("sec", "/tmp/tree").matches] == ["second"]


def test_output_keeps_its_order_and_a_bad_command_says_why(backend):
    ran = backend.execute("echo 1; echo 2 >&2; echo 3; exit 5")
    assert (ran.output, ran.exit_code) == ("1\n2\n3\n", 5)
    assert "syntax error" in backend.execute("echo (").output
    assert "NUL" in backend.execute("echo \0").output


def test_time_limits(backend):
    hasty = TorporSandbox(backend.sandbox, timeout=0.2)
    for ran in (hasty.execute("sleep 100"), backend.execute("sleep 100", timeout=1)):
        assert ran.exit_code == 124 and "timeout" in ran.output
    assert hasty.execute("sleep 0.4", timeout=0).exit_code == 0


def test_commands_and_edits_longer_than_an_argument(backend):
    ran = backend.execute(f"wc -c <<'END'\n{'x' * 300_000}\nEND\ncat; exit 3")
    assert (ran.output, ran.exit_code) == ("300001\n", 3)
    backend.write("/tmp/letter", "old")
    assert backend.edit("/tmp/letter", "old", "ж" * 24_000).error is None
    assert backend.sandbox.files.read_text("/tmp/letter") == "ж" * 24_000


def test_each_transfer_fails_alone(backend):
    expected = {
        "/etc/passwd": "permission_denied",
        "/new/file": "permission_denied",
        "/tmp": "is_directory",
        "/tmp/it's $(a) file": None,
        "/tmp/it's $(a) file/below": "invalid_path",
        "/tmp/\0": "invalid_path",
        "/tmp/" + "x" * 300: "invalid_path",
    }
    sent = backend.upload_files([(path, b"\xff") for path in expected])
    assert {each.path: each.error for each in sent} == expected
    got = backend.download_files(["/etc/shadow", "/tmp", "/tmp/it's $(a) file"])
    assert [each.error or each.content for each in got] == ["permission_denied", "is_directory", b"\xff"]


def test_a_fork_is_apart_and_a_sleep_keeps_processes(backend):
    pid = backend.execute("sleep 1000 & echo $!").output.strip()
    with backend.sandbox.fork()[0] as sandbox:
        fork = TorporSandbox(sandbox)
        sandbox.sleep(tier="disk")
        assert fork.execute(f"kill {pid}").exit_code == 0
    assert backend.execute(f"kill {pid}").exit_code == 0
    assert "terminated" in fork.download_files(["/etc/passwd"])[0].error
    with pytest.raises(TorporError, match="terminated"):
        fork.execute("true")


def test_it_takes_only_a_sandbox(backend):
    with pytest.raises(InvalidError, match=r"Sandbox\.get"):
        TorporSandbox(backend.id)

"""An idempotency key names one call, with every one of its arguments."""

import pytest
from support.waiting import refused

from torpor import Sandbox

LARGE = b"x" * (3 << 19)  # the SDK sends what is past 1 MiB in further calls
FIRST = {"command": "wc -c", "cwd": "/", "env": {"A": "1"}, "user": "user", "stdin": "one", "timeout": 60}
OTHERS = {"command": "cat", "cwd": "/tmp", "env": {"A": "2"}, "user": "root", "stdin": "two", "timeout": 61}


@pytest.fixture
def sandbox(home):
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.mark.parametrize("call", ["exec", "spawn"])
def test_a_command(sandbox, call):
    start = getattr(sandbox, call)
    start(**FIRST, idempotency_key="k")
    for name, value in [*OTHERS.items(), ("stdin", None), ("stdin", LARGE)]:
        with refused("idempotency_key_reused"):
            start(**FIRST | {name: value}, idempotency_key="k")
    start(**FIRST, idempotency_key="k")
    assert len(sandbox.processes()) == 1


def test_input_that_comes_in_pieces(sandbox):
    for _ in range(2):
        assert sandbox.exec("wc -c", stdin=LARGE, idempotency_key="k").stdout == f"{len(LARGE)}\n"
    for other in (LARGE[:-1] + b"y", LARGE[:-1], LARGE + LARGE):
        with refused("idempotency_key_reused"):
            sandbox.exec("wc -c", stdin=other, idempotency_key="k")


def test_input_that_is_piped_to_the_command_line(home, sandbox):
    def count(key, text):
        return home.cli("exec", "--idempotency-key", key, sandbox.id, "wc -c", input=text, check=False)

    for key, text in (("small", "one"), ("large", LARGE.decode())):
        assert [count(key, text).stdout for _ in range(2)] == [f"{len(text)}\n"] * 2
        other = count(key, text + "more")
        assert other.returncode and not other.stdout and "idempotency_key_reused" in other.stderr


def test_a_write(sandbox):
    process = sandbox.spawn("cat")
    for _ in range(2):
        process.write("one", idempotency_key="k")
    for data, close in (("two", False), ("one", True), ("", True)):
        with refused("idempotency_key_reused"):
            process.write(data, close=close, idempotency_key="k")
    for _ in range(2):
        process.write("", close=True, idempotency_key="end")
    assert process.wait(60).stdout == "one"


def test_a_context_a_resize_and_an_import(sandbox, tmp_path):
    exports = [tmp_path / "a", tmp_path / "b"]
    for path in exports:
        sandbox.stop()
        sandbox.export(path)
        sandbox.start()
        sandbox.files.write("file", path.name)
    terminal = sandbox.spawn("cat", pty=True)
    for number, (call, first, other) in enumerate(
        [
            (sandbox.create_context, ["a"], ["b"]),
            (terminal.resize, [9, 9], [9, 8]),
            (Sandbox.import_, *zip(exports)),
        ]
    ):
        key = f"{sandbox.id}-{number}"
        answers = [call(*first, idempotency_key=key) for _ in range(2)]
        assert len({getattr(each, "id", None) for each in answers}) == 1
        with refused("idempotency_key_reused"):
            call(*other, idempotency_key=key)

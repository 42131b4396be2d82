import asyncio
import hashlib
import random
import signal
from pathlib import PurePath

import pytest
from support.threads import Threads
from support.waiting import refused, until

from torpor import AsyncSandbox, Sandbox

MIB = 1 << 20


def alive(box, pattern):
    return box.exec(["pgrep", "-f", pattern]).stdout.split()


def test_options(box):
    result = box.exec("id -un; pwd; echo $FROM_SANDBOX $HOME; echo oops >&2; exit 7")
    assert (result.stdout, result.stderr) == ("user\n/home/user\nyes /home/user\n", "oops\n")
    assert (result.exit_code, result.timed_out, result.truncated) == (7, False, False)
    result = box.exec('id -un; pwd; echo "$X"; cat', "/tmp", {"X": "a 'b'"}, "root", "in\0put")
    assert result.stdout == "root\n/tmp\na 'b'\nin\0put"
    assert box.exec("pwd", cwd="..").stdout == "/home\n"
    assert box.exec(["printf", "%s|", "$HOME", "a b", "", "*"]).stdout == "$HOME|a b||*|"
    assert box.exec("kill -TERM $$").exit_code == 128 + signal.SIGTERM
    assert box.exec("no-such-program").exit_code == 127
    with refused("command_failed") as caught:
        box.exec("echo why >&2; false", check=True)
    assert "why" in str(caught.value) and caught.value.result.exit_code == 1


def test_input_ends_at_once_without_stdin(box):
    assert box.exec("cat; echo done").stdout == "done\n"
    assert box.exec("cat /dev/stdin > /dev/stdout", stdin="x").stdout == "x"


def test_large_input_comes_back_whole(box):
    data = random.Random(1).randbytes(9 * MIB + 1)
    assert box.exec("cat", stdin=data).stdout_bytes == data
    assert box.exec("head -c 1", stdin=data).stdout_bytes == data[:1]


def test_a_background_child_that_holds_the_pipe_lives_on(box):
    script = "(while [ ! -e /tmp/go ]; do sleep .05; done; seq 100000 && touch /tmp/wrote) & echo first"
    assert box.exec(script).stdout == "first\n"
    box.exec("touch /tmp/go")
    until(lambda: box.exec("ls /tmp/wrote").exit_code == 0)


def test_a_timeout_kills_every_descendant(box):
    bystander = box.spawn("sleep 4199")
    script = """
        trap '' TERM
        sleep 4101 &
        setsid sleep 4102 &
        (setsid env -i sh -c 'sleep 4103 &' &)
        sudo sleep 4104 &
        until [ $(pgrep -fc '^sleep 410') = 4 ]; do sleep .05; done
        printf 'so far'; sleep 4105"""
    result = box.exec(script, timeout=4)
    assert (result.timed_out, result.stdout) == (True, "so far")
    assert result.exit_code != 0 and not alive(box, "sleep 410")
    assert bystander.info().state == "running"


def test_output_is_bytes(box):
    result = box.exec(r"printf '\xe2\x82'; sleep .2; printf '\xac\n\n\xff\r\nend'")
    assert result.stdout_bytes == b"\xe2\x82\xac\n\n\xff\r\nend"
    assert result.stdout == "€\n\n\ufffd\r\nend"


def test_output_past_the_limit_is_truncated_and_keeps_its_end(box):
    script = f"head -c {70 * MIB} /dev/zero; printf end"
    for result in (box.exec(script), (process := box.spawn(script)).wait()):
        assert result.truncated and result.stdout_bytes.endswith(b"end")
        assert len(result.stdout_bytes) == 64 * MIB
    assert next(process.output()).offset == 6 * MIB + 3
    streamed = sum(len(getattr(item, "data", b"")) for item in box.exec_stream(script))
    assert streamed == 70 * MIB + 3


def test_a_new_client_reads_from_any_offset(box):
    box.spawn("printf one; sleep .1; printf two >&2; sleep .1; printf three", name="parts").wait()
    process = Sandbox.get(box.id).process("parts")
    chunks = [(chunk.stream, chunk.offset, chunk.data) for chunk in process.output()]
    assert chunks == [("stdout", 0, b"one"), ("stderr", 3, b"two"), ("stdout", 6, b"three")]
    for offset in (*range(13), -4):
        assert b"".join(chunk.data for chunk in process.output(offset)) == b"onetwothree"[offset:]
    assert box.process(process.id).pid == process.pid
    assert process.id in [each.id for each in box.processes()]


def test_a_stuck_command_and_a_stalled_reader_hold_up_no_other(box):
    stalled = box.exec_stream(f"head -c {32 * MIB} /dev/zero")
    next(stalled)
    deaf = box.spawn("sleep 4200")
    deaf.write(bytes(MIB))
    with Threads(8) as pool:
        answers = pool.map(lambda number: box.exec(f"echo {number}").stdout, range(24))
        assert list(answers) == [f"{number}\n" for number in range(24)]
    assert sum(len(getattr(item, "data", b"")) for item in stalled) == 32 * MIB
    deaf.kill()


def test_write_wait_and_kill(box):
    process = box.spawn("sha256sum")
    with refused("wait_timeout"):
        process.wait(timeout=0.2)
    process.write(b"a", idempotency_key="once")
    process.write(b"a", idempotency_key="once")
    process.write("é", close=True)
    assert process.wait().stdout.split()[0] == hashlib.sha256("aé".encode()).hexdigest()
    process.kill()
    process = box.spawn("setsid sleep 4301 & sleep 4302")
    until(lambda: len(alive(box, "^sleep 430")) == 2)
    process.kill()
    assert process.wait().exit_code == 137 and not alive(box, "sleep 430")
    process = box.spawn("sleep 4303")
    process.kill("term")
    assert process.wait().exit_code == 143


def test_a_key_runs_a_command_once(box):
    script = "echo x >> once; wc -l < once"
    assert [box.exec(script, idempotency_key="k").stdout for _ in range(2)] == ["1\n", "1\n"]
    assert sum(event.data.get("command") == script for event in box.events()) == 1
    with refused("idempotency_key_reused"):
        box.exec("true", idempotency_key="k")


@pytest.mark.slow
def test_a_key_whose_process_is_forgotten_does_not_run_again(box):
    box.exec("echo x >> early", idempotency_key="early")
    for _ in range(257):
        box.exec("true")
    with refused("result_expired"):
        box.exec("echo x >> early", idempotency_key="early")
    assert box.exec("cat early").stdout == "x\n"


@pytest.mark.parametrize(
    ("code", "command", "options"),
    [
        ("user_not_found", "true", {"user": "ghost"}),
        ("cwd_not_found", "true", {"cwd": "/no/where"}),
        ("cwd_not_a_folder", "true", {"cwd": "/etc/passwd"}),
        ("permission_denied", "true", {"cwd": "/root"}),
        ("command_not_found", ["no-such-program"], {}),
        ("command_not_executable", ["/etc/passwd"], {}),
        ("command_not_executable", ["/etc"], {}),
        ("command_too_large", ["echo", "x" * 200_000], {}),
        ("command_too_large", "echo " + "é" * 600_000, {}),
        ("command_too_large", "echo " + "x" * 2_000_000, {}),
        ("invalid_argument", "a\0b", {}),
        ("invalid_argument", [], {}),
        ("invalid_argument", 5, {}),
        ("invalid_env", "true", {"env": {"A=B": "c"}}),
        ("invalid_argument", "true", {"stdin": 5}),
        ("invalid_duration", "true", {"timeout": -1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input(box, code, command, options):
    before = len(box.processes())
    for start in (box.exec, box.spawn):
        with refused(code):
            start(command, **options)
    assert len(box.processes()) == before


def test_a_long_script_runs(box):
    for size in (140_000, 1_000_000):
        text = "é'\"$1\\\n" * (size // 8)
        script = f"cat - /dev/fd/3 3<<'END'\n{text}END\necho $# $0 $1; exit 3"
        for command, last in (
            (script, "0 /bin/bash"),
            (["sh", "-ec", script], "0 sh"),
            (["bash", "-o", "pipefail", "-c", script, "name", "one"], "1 name one"),
        ):
            done = box.exec(command, stdin="input\n")
            assert (done.exit_code, done.stdout == f"input\n{text}{last}\n") == (3, True), done.stderr[:200]
    script = f"echo x >> long #{'x' * 300_000}"
    for _ in range(2):
        assert box.spawn(script, idempotency_key="long").wait(60).exit_code == 0
    with refused("idempotency_key_reused"):
        box.spawn(script + "y", idempotency_key="long")
    assert box.exec("cat long").stdout == "x\n"


def test_bad_calls_on_a_process(box):
    process = box.spawn("cat; sleep 4400", name="taken")
    with refused("process_name_taken"):
        box.spawn("true", name="taken")
    with refused("not_a_terminal"):
        process.resize(10, 10)
    with refused("invalid_argument"):
        process.kill("SIGNOTHING")
    process.write("", close=True)
    with refused("stdin_closed"):
        process.write("x")
    process.kill()
    with refused("process_finished"):
        process.write("x")
    with refused("process_not_found"):
        box.process("no/such ☃")


async def test_the_asynchronous_form(box):
    sandbox = await AsyncSandbox.get(box.id)
    results = await asyncio.gather(*(sandbox.exec(f"echo {number}") for number in range(5)))
    assert [int(result.stdout) for result in results] == list(range(5))
    process = await sandbox.spawn("cat")
    await process.write("hello", close=True)
    assert [chunk.data async for chunk in process.output()] == [b"hello"]


def test_strict_sudo_is_for_those_whom_the_image_names(sandbox):
    def may(rule):
        sandbox.files.write("/etc/sudoers.d/rule", f"{rule}\n", user="root")
        return sandbox.exec("sudo true").exit_code == 0

    assert may("")
    sandbox.files.write("/etc/torpor-strict-sudo", "", user="root")
    assert may("user ALL=(ALL:ALL) NOPASSWD: ALL")
    for rule in ("", "user ALL=NOPASSWD: /bin/ls", "#user ALL=NOPASSWD:ALL", "users ALL=NOPASSWD:ALL"):
        assert not may(rule), rule


def test_sudo(box):
    assert box.exec("sudo id -un; sudo -u nobody id -un; sudo pwd").stdout == "root\nnobody\n/home/user\n"
    result = box.exec("echo text | sudo tee /root/file; sudo -n sh -c 'cat /root/file >&2; exit 9'")
    assert (result.stdout, result.stderr, result.exit_code) == ("text\n", "text\n", 9)
    script = "export A=1; for o in -H -E --preserve-env=A A=2; do sudo $o printenv A || echo -; done"
    assert box.exec(script).stdout == "-\n1\n1\n2\n"
    assert box.exec("sudo -i pwd; sudo -v && sudo -- printenv SUDO_USER").stdout == "/root\nuser\n"
    assert box.exec("sudo -s", stdin="id -u").stdout == "0\n"
    assert box.exec("sudo yes | head -1; bash -lc 'sudo sudo id -u'").stdout == "y\n0\n"
    assert box.exec("timeout 2 sudo sleep 4500").exit_code == 124
    until(lambda: not alive(box, "sleep 4500"))


@pytest.mark.parametrize(
    ("command", "user", "words"),
    [
        ("sudo nothing", None, "command not found"),
        ("sudo -u ghost id", None, "no user"),
        ("sudo --wat id", None, "usage"),
        ("sudo", None, "usage"),
        ("sudo id", "nobody", "may not use sudo"),
    ],
)
def test_sudo_says_why_not(box, command, user, words):
    result = box.exec(command, user=user)
    assert (result.exit_code, result.stdout) == (1, "") and words in result.stderr


def test_paths_and_whole_numbers_are_taken_as_text(sandbox):
    result = sandbox.exec(
        [PurePath("/bin/sh"), "-c", "echo $0 $PWD $(id -u)", 7], cwd=PurePath("/tmp"), user=0
    )
    assert result.stdout == "7 /tmp 0\n"
    with refused("invalid_argument") as caught:
        sandbox.exec([])
    assert "empty list" in str(caught.value)

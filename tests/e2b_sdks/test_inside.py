import gzip
import hashlib
import io
import random

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox as Interpreter
from support.waiting import until

pytestmark = pytest.mark.slow

DATA = random.Random(0).randbytes(3 << 20)


def address(sandbox, port=49983):
    return {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": str(port)}


def test_commands(sandbox):
    commands = sandbox.commands
    assert (
        commands.run("echo $A $USER; pwd", envs={"A": "1"}, user="root", cwd="/tmp").stdout
        == "1 root\n/tmp\n"
    )
    for script, code in (("echo no >&2; exit 137", 137), ("kill -9 $$", -1)):
        with pytest.raises(CommandExitException) as caught:
            commands.run(script)
        assert caught.value.exit_code == code
    with pytest.raises(InvalidArgumentException):
        commands.run("true", cwd="/nowhere")
    assert commands.run(f"printf {'x' * 300_000} | wc -c").stdout == "300000\n"
    for size in (2 << 20, 5 << 20):
        with pytest.raises(InvalidArgumentException, match=r"limit of|is over"):
            commands.run("#" * size)
    with pytest.raises(AuthenticationException):
        commands.run("true", user="nobody-at-all")
    with pytest.raises(TimeoutException):
        commands.run("sleep 600", timeout=1)
    until(lambda: not commands.list())

    first = commands.run("sha256sum", background=True, stdin=True, envs={"B": "2"}, timeout=0)
    first.disconnect()
    assert [(each.pid, each.envs) for each in commands.list()] == [(first.pid, {"B": "2"})]
    again = commands.connect(first.pid)
    again.send_stdin(DATA)
    again.close_stdin()
    assert again.wait().stdout.split()[0] == hashlib.sha256(DATA).hexdigest()
    assert not commands.kill(first.pid)


def test_a_terminal_and_git(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0 and b"30 111" in b"".join(shown)
    sandbox.git.init("repo")
    sandbox.files.write("repo/new", "text")
    assert [each.name for each in sandbox.git.status("repo").file_status] == ["new"]


def test_files(sandbox):
    files, names = sandbox.files, ['d/a "b".txt', "d/é\\;x", "d/sub/empty"]
    written = files.write_files([{"path": name, "data": name.removesuffix(names[2])} for name in names])
    assert [each.path for each in written] == [f"/home/user/{name}" for name in names]
    assert [files.read(name) for name in names] == [*names[:2], ""]
    for options in ({}, {"gzip": True}, {"use_octet_stream": True}):
        files.write("big", io.BytesIO(DATA), metadata={"Kind": "noise"}, **options)
        assert files.read("big", format="bytes") == DATA and files.get_info("big").metadata == {
            "kind": "noise"
        }
    sandbox.commands.run("ln -s sub d/link; touch d/$'\\xff'")
    listed = {each.name: each.type for each in files.list("d", depth=2)}
    assert listed["link"] == FileType.DIR and listed["empty"] == listed["\ufffd"] == FileType.FILE
    assert files.make_dir("x/y") and not files.make_dir("x/y")
    for refused in (lambda: files.make_dir("big"), lambda: files.read("d"), lambda: files.remove("")):
        with pytest.raises(InvalidArgumentException):
            refused()
    files.rename("big", "x/z/big")
    files.remove("x")
    with pytest.raises(FileNotFoundException):
        files.read("x/z/big")


def test_a_poll_sees_what_came_just_before_it(sandbox):
    watch = sandbox.files.watch_dir("/home/user", recursive=True)
    for name in map(str, range(10)):
        sandbox.files.write(name, "text")
        seen = [(event.name, event.type.value) for event in watch.get_new_events()]
        assert seen == [(name, "create"), (name, "chmod"), (name, "write")]
    watch.stop()


def test_signed_urls_and_tokens(sandbox, http):
    other = Sandbox.create()
    for each in (sandbox, other):
        assert http.post(each.upload_url("note"), files={"file": each.sandbox_id.encode()}).status_code == 200
    link = sandbox.download_url("note", use_signature_expiration=600)
    reply = http.get(link)
    assert reply.text == sandbox.sandbox_id and reply.headers["content-security-policy"] == "sandbox"
    refusals = [
        http.get(link.replace("note", "else")),
        http.post(link, content=b"a link for reading"),
        http.get(sandbox.download_url("note", use_signature_expiration=-5)),
        http.get("/files?path=note", headers=address(sandbox)),
        http.get("/files?path=note", headers=address(sandbox) | {"x-access-token": other._envd_access_token}),
        http.post("/process.Process/List", json={}, headers=address(sandbox)),
        http.post("/execute", json={"code": "1"}, headers=address(sandbox, 49999)),
    ]
    assert {each.status_code for each in refusals} == {401}

    cut = {"content-encoding": "gzip"}, gzip.compress(DATA)[:5000]
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="note"\r\n\r\nhalf'
    for headers, body in (cut, ({"content-type": "multipart/form-data; boundary=b"}, part)):
        assert http.post(sandbox.upload_url("note"), content=body, headers=headers).status_code == 400
    assert sandbox.files.read("note") == sandbox.sandbox_id


def test_the_code_interpreter(http, key, home):
    sandbox = Interpreter.create("base")
    run = sandbox.run_code("import os; x = 41; print(os.environ['A']); x + 1", envs={"A": "a"})
    assert (run.text, "".join(run.logs.stdout), run.execution_count) == ("42", "a\n", 1)
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert context.id in [each.id for each in sandbox.list_code_contexts()]
    sandbox.restart_code_context(context)
    sandbox.remove_code_context(context)
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", timeout=2)
    assert sandbox.run_code("x").text == "41"
    with pytest.raises(TimeoutException):
        sandbox.run_code("y=$E2B_SANDBOX; sleep 600", language="bash", timeout=2)
    assert sandbox.run_code("echo $y", language="bash").logs.stdout == ["true\n"]
    shell = sandbox.create_code_context(language="bash")
    assert (shell.language, sandbox.run_code("false", context=shell).error.name) == ("bash", "ExitStatus")
    for language, words in {"r": "and bash, not 'r'", "js": "needs `node`"}.items():
        with pytest.raises(Exception, match=words):
            sandbox.run_code("1", language=language)
    assert http.get("/contexts", headers=address(sandbox, 49999)).status_code == 401
    other = Interpreter.connect(sandbox.sandbox_id, api_key=key("agent", name="for-contexts"))
    assert other.list_code_contexts()
    as_access_token = {"x-access-token": other.traffic_access_token.partition(".")[2]}
    assert http.post("/execute", headers=address(sandbox, 49999) | as_access_token).status_code == 401
    home.json("key", "revoke", "for-contexts")
    with pytest.raises(Exception, match="revoked"):
        other.list_code_contexts()


def test_a_command_keeps_the_path_that_it_was_given():
    commands = Sandbox.create(envs={"PATH": "/tools:/usr/bin"}).commands
    assert "/tools:/usr/bin" in commands.run("echo $PATH").stdout
    assert "/own:/usr/bin" in commands.run("echo $PATH", envs={"PATH": "/own:/usr/bin"}).stdout

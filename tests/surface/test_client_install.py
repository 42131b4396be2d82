"""What `pip install` gives macOS and Windows: a client, with none of the daemon's libraries."""

import os
import subprocess

import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client
from support.homes import Home
from support.platforms import python_on
from support.serving import serve

pytestmark = pytest.mark.slow

MAIN = "from torpor.cli import main; main()"
# Runs each command line in turn, and prints its exit code.
COMMANDS = """
import shlex
from torpor.cli import main
for line in sys.argv[1:]:
    sys.argv = ["torpor", *shlex.split(line)]
    try:
        main()
    except SystemExit as end:
        print(f"\\nexit {end.code or 0}: {line}", flush=True)
"""


@pytest.fixture(scope="module")
def remote(shared_home):
    """The settings of a client of a daemon on a TCP port."""
    with Home("remote", shared_home, TORPOR_POOL_SIZE="0") as home, serve(home) as server:
        yield {"TORPOR_URL": server.url, "TORPOR_API_KEY": server.key()}


@pytest.fixture
def run(client_python, tmp_path):
    def run(platform, code, *arguments, **settings):
        argv = [client_python, *python_on(platform, code)[1:], *arguments]
        env = {"HOME": str(tmp_path), "PATH": os.defpath, **settings}
        return subprocess.run(
            argv, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    return run


def test_it_has_none_of_the_daemons_libraries(run):
    names = "alembic botocore dns fastapi obstore prometheus_client psycopg sqlalchemy zstandard"
    code = "from importlib.util import find_spec; print(*filter(find_spec, sys.argv[1:]))"
    found = run("darwin", code, "mcp", *names.split())
    assert found.stdout == "mcp\n", found.stderr


@pytest.mark.parametrize(("platform", "copied"), [("darwin", "folder"), ("win32", "linux_needed")])
def test_the_sdk_works(run, remote, platform, copied):
    code = """
from torpor import *
import torpor.sdk.terminal
with Sandbox.create() as sb:
    sb.files.write("/tmp/a", "hello")
    print(sb.exec("mkdir /tmp/folder; cp /tmp/a /tmp/folder; cat /tmp/a").stdout)
    for copy in (lambda: sb.files.download("/tmp/folder", "here"), lambda: sb.files.upload(".", "/tmp/back")):
        try:
            print(copy().type)
        except SetupError as error:
            print(error.code)
"""
    done = run(platform, code, **remote)
    assert done.stdout.split() == ["hello", copied, copied], done.stderr


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_client_commands_work(run, remote, tmp_path, platform):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    lines = """--help; doctor; create --name a --egress example.com; ls; show a; exec a -- true; ps a;
        cp app/Dockerfile a:/tmp/file; exec a -- test -s /tmp/file; egress a --remove example.com;
        listener open a 80; checkpoint a --name one; diff a one; history a; pause a; events a; usage;
        approvals; image build app --name app; image ls; volume list; secret list; key list; quota show;
        hosts list; e2b env; open --no-browser; fleet job; ssh-config; rm a"""
    lines = [line.strip() for line in lines.split(";")]
    done = run(platform, COMMANDS, *lines, **remote)
    exits = [line for line in done.stdout.splitlines() if line.startswith("exit ")]
    assert exits == [f"exit 0: {line}" for line in lines], done.stderr


def test_a_terminal_on_windows_is_refused(run, remote):
    done = run("win32", MAIN, "run", "--tty", "--", "true", **remote)
    assert done.returncode == 1 and done.stderr.endswith("WSL 2 [linux_needed]\n"), done.stderr


def test_https_to_a_plain_server_is_explained(run, remote):
    done = run("darwin", MAIN, "ls", **remote | {"TORPOR_URL": remote["TORPOR_URL"].replace("http", "https")})
    assert done.stderr.endswith("write http:// in TORPOR_URL [invalid_setting]\n"), done.stderr


async def test_the_mcp_server_works(client_python, remote, tmp_path):
    arguments = [*python_on("darwin", MAIN)[1:], "mcp"]
    command = StdioServerParameters(command=str(client_python), args=arguments, env=remote, cwd=tmp_path)
    async with stdio_client(command) as streams, ClientSession(*streams) as session:
        await session.initialize()
        await session.call_tool("create_sandbox", {"name": "mcp"})
        reply = await session.call_tool("exec", {"sandbox": "mcp", "command": "echo $((6 * 7))"})
    assert not reply.is_error and "42" in reply.content[0].text


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_daemons_commands_say_that_they_need_linux(run, platform):
    lines = ["serve", "setup", "doctor", "bench", "demo", "fleet up", "repair", "backup a", "restore a"]
    lines += [f"daemon {each}" for each in ("install", "status", "stop")]
    done = run(platform, COMMANDS, *lines)
    assert [line.split()[-1] for line in done.stderr.splitlines()] == ["[linux_needed]"] * len(lines), (
        done.stderr
    )
    assert done.stdout.count("exit 1: ") == len(lines)

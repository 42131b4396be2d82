"""OpenSSH's real clients, with a configuration of the test's own, and `torpor forward`."""

import contextlib
import json
import socket
import subprocess
import tempfile
from pathlib import Path

from support.homes import TORPOR
from support.waiting import until
from torpor.ssh import config

# Answers each connection, once the client has ended it, with what it got. A `!` is answered at once.
ECHO = """
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        got = []
        while data := self.request.recv(1 << 20):
            self.request.sendall(data) if data == b"!" else got.append(data)
        self.request.sendall(b"".join(got))
socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Echo).serve_forever(None)
"""


class Ssh:
    """Every client gets `-F`, since ssh finds ~/.ssh by the account and not by HOME."""

    def __init__(self, folder, sandbox):
        self.host, self.config = f"{sandbox.name or sandbox.id}.torpor", Path(folder, "config")
        self.control = Path(folder, "master")
        self.config.write_text(
            f"{config.block()}    ControlPath {self.control}\n    SendEnv SENT LANG LC_*\n"
        )

    def run(self, program, *arguments, check=True, input=b"", **options):
        argv = [program, "-F", self.config, *arguments]
        done = subprocess.run(argv, input=input, capture_output=True, timeout=120, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def __call__(self, command, *options, **more):
        return self.run("ssh", *options, self.host, command, **more)

    def start(self, *command, options=()):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return running(["ssh", "-F", self.config, *options, self.host, *command], bufsize=0, **pipes)


@contextlib.contextmanager
def running(argv, **options):
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()
            process.communicate(timeout=60)  # ssh's proxy holds stderr, and must end before the daemon does


@contextlib.contextmanager
def connected(sandbox):
    """An `Ssh` whose clients share one connection, since each new one starts a Python."""
    with tempfile.TemporaryDirectory() as folder:  # a short path, for the socket
        ssh = Ssh(folder, sandbox)
        with ssh.start(options=["-M", "-N"]) as ssh.master:
            until(lambda: ssh.control.exists() or ssh.master.poll() is not None)
            assert ssh.master.poll() is None, ssh.master.stderr.read()
            yield ssh


@contextlib.contextmanager
def forwarding(sandbox, *ports):
    """Yields the process of `torpor forward`, and its local ports."""
    argv = [*TORPOR, "forward", sandbox.id, *(f"0:{port}" for port in ports), "--json"]
    with running(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        yield process, *(json.loads(process.stdout.readline())["local_port"] for _ in ports)


def dial(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def ping(connection):
    connection.sendall(b"!")
    assert connection.recv(1) == b"!"


def echoed(connection, data):
    """Send to `ECHO`, end the sending half, and read the answer to its end."""
    with connection, connection.makefile("rb") as answer:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return answer.read()

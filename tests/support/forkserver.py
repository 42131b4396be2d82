"""Starts the command line and the daemon by forking a process that has already imported them.

Imports are most of what either costs to start, and the suite starts them about a thousand times. Each is
still a process of its own, with the caller's arguments, environment, folder, network and standard streams.
A test about signals, terminals or start-up itself runs `homes.TORPOR` instead, which is a fresh interpreter.

`multiprocessing`'s fork server cannot stand in for `subprocess.run`, so a small relay does: it passes its own
descriptors to the server, and exits as the forked process did.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

_PROGRAMS = [[sys.executable, "-m", name] for name in ("torpor", "torpor.daemon")]
_MODULES = (
    *("torpor.sdk.public", "torpor.sdk.client", "httpcore"),
    *("torpor.daemon.server", "alembic.command", "alembic.config", "sqlalchemy.dialects.sqlite"),
    "uvicorn.protocols.websockets.auto",
)
_FOLDERS = ("torpor.cli.commands", "torpor.routes.v1", "torpor.daemon.mounts")
_CLONE_NEWNET = 0x40000000
_RELAY = """
import _signal, _socket, marshal, os, sys
ours, theirs = _socket.socketpair()
numbers = b"".join(each.to_bytes(4, sys.byteorder) for each in (0, 1, 2, theirs.fileno()))
_socket.socket(fileno=int(sys.argv[1])).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])
theirs.close()
ours.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd(), f"/proc/{os.getpid()}/ns/net")))
_, code = map(int, open(ours.fileno(), closefd=False))
if code < 0:
    if -code != _signal.SIGKILL:
        _signal.signal(-code, _signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
"""


def _inherited(env):
    """What a fork would take from the server, and a fresh interpreter from its caller."""
    read_at_start = {name: value for name, value in env.items() if name.startswith(("PYTHON", "LC_", "LANG"))}
    return read_at_start, os.sched_getaffinity(0)


_AT_IMPORT = _inherited(os.environ)


def run(command, *, env=None, **options):
    """Like `subprocess.run`. It forks if the command is Torpor's, and if that makes no difference."""
    if command[:3] in _PROGRAMS and _inherited(os.environ) == _inherited(env or os.environ) == _AT_IMPORT:
        server = _server().fileno()
        command = [sys.executable, "-ISc", _RELAY, str(server), *command[2:]]
        options["pass_fds"] = [server]
    return subprocess.run(command, env=env, **options)


class Process:
    """`torpor ARGUMENTS` in the background, with the methods of `Popen` that signal it and wait for it.

    `network` is the path of its network namespace. `modules` are further ones to import before the fork.
    """

    def __init__(self, arguments, *, env, log, network, modules=()):
        self.returncode = None
        self._reports, theirs = socket.socketpair()
        with theirs, open(os.devnull) as nothing:
            socket.send_fds(
                _server(*modules), [b"."], [each.fileno() for each in (nothing, log, log, theirs)]
            )
        self._reports.sendall(marshal.dumps((["torpor", *arguments], env, os.getcwd(), network)))
        self.pid = self._read_report()

    def _read_report(self):
        with self._reports.makefile("rb", buffering=0) as lines:
            return int(lines.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = self._read_report()
        return self.returncode

    def wait(self, timeout):
        assert self.poll(timeout) is not None, f"it still runs after {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@functools.cache
def _server(*modules):
    """The socket of this process's server, which ends when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        argv = [sys.executable, "-P", __file__, *modules]
        process = subprocess.Popen(argv, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (process.kill(), process.wait(), ours.close()))
    return ours


def _preload():
    import typer.main

    from torpor import plugins
    from torpor.cli.app import app

    gc.disable()
    for name in (*_MODULES, *sys.argv[1:]):
        importlib.import_module(name)
    for name in _FOLDERS:
        plugins.modules(name)
    typer.main.get_command = functools.cache(typer.main.get_command)  # it analyses every command
    typer.main.get_command(app)
    gc.freeze()
    gc.enable()


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve():
    """Fork for each request. Returns the request in the process that is to carry it out."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, _reap)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.detach()
            return _fork_and_report(*descriptors)
        for each in descriptors:
            os.close(each)
    sys.exit()


def _fork_and_report(stdin, stdout, stderr, relay):
    """Return the request in a child. The parent reports its pid and its end, or kills it with the relay."""
    with open(relay, "rb", closefd=False) as file:
        request = marshal.load(file)
    if (child := os.fork()) == 0:
        for number, each in enumerate((stdin, stdout, stderr)):
            os.dup2(each, number)
            os.close(each)
        os.close(relay)
        return request
    try:
        for each in (stdin, stdout, stderr):
            os.close(each)
        with contextlib.suppress(BrokenPipeError):
            os.write(relay, b"%d\n" % child)
        if relay in select.select([relay, os.pidfd_open(child)], [], [])[0]:
            os.kill(child, signal.SIGKILL)
        os.write(relay, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def _show_in_proc(module):
    """Overwrite /proc/self/cmdline, by which Torpor knows a daemon that a client started."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(
        start, os.fsencode(f"{sys.executable}\0-m\0{module}").ljust(end - start, b"\0"), end - start
    )


def _become(argv, env, folder, network):
    """Go on as `python -m ARGV` would."""
    if not os.path.samefile(network, "/proc/self/ns/net"):
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    importlib.reload(sys.modules["torpor.faults"])  # it reads its variable once
    sys.argv, sys.orig_argv = argv, [sys.executable, "-m", *argv]
    sys.stdin = open(0, errors=sys.stdin.errors, newline="\n", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors=sys.stderr.errors, closefd=False)  # noqa: SIM115
    _show_in_proc(argv[0])
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _preload()
    _become(*_serve())

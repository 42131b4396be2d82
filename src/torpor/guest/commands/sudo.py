"""Run a command as root or as another user."""

from __future__ import annotations

import contextlib
import fcntl
import getopt
import os
import resource
import shlex
import signal
import socket
import struct
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from typing import Any

from .. import local, wakeup
from ..terminal import Terminal

_USAGE = "usage: sudo [-EHiknsSv] [-u USER] [-g GROUP] [-D FOLDER] [VAR=VALUE]... [COMMAND...]"
_LONG = {
    "user=": "-u",
    "group=": "-g",
    "chdir=": "-D",
    "prompt=": "-p",
    "login": "-i",
    "shell": "-s",
    "preserve-env": "-E",
    "keep=": "--keep",
    "set-home": "-H",
    "non-interactive": "-n",
    "stdin": "-S",
    "validate": "-v",
    "reset-timestamp": "-k",
    "remove-timestamp": "-K",
    "list": "-l",
    "help": "-h",
    "askpass": "-A",
    "background": "-b",
    "version": "-V",
}
_KEPT = ("TERM", "COLORTERM", "DISPLAY", "LANG", "LANGUAGE", "TZ")
_NEVER_KEPT = ("USER", "LOGNAME", "PATH", "SHELL")
_SHELLS = ("bash", "sh", "dash", "ash", "zsh", "fish", "su")
_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, signal.SIGWINCH),
)


def main(argv: list[str]) -> int:
    try:
        options, command = _parse(argv)
    except getopt.GetoptError as error:
        print(f"sudo: {error}\n{_USAGE}", file=sys.stderr)
        return 1
    if "-h" in options or "-V" in options:
        print(f"Torpor's sudo. It never asks for a password.\n{_USAGE}")
        return 0
    env = _environment(options, command)
    if "-l" in options or not (command or {"-i", "-s"} & set(options)):
        if not {"-l", "-v", "-k", "-K"} & set(options):
            print(_USAGE, file=sys.stderr)
            return 1
        command = ["echo", "    (ALL : ALL) NOPASSWD: ALL"] if "-l" in options else ["true"]
    if "-b" in options and os.fork():
        return 0
    try:
        return _run(options, command, env)
    except local.LocalError as error:
        missing = error.code == "command_not_found" and command
        print(f"sudo: {command[0]}: command not found" if missing else f"sudo: {error}", file=sys.stderr)
        return 1


def _parse(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    # getopt has no option with an optional value.
    spelled = [word.replace("--preserve-env=", "--keep=", 1) for word in argv]
    found, rest = getopt.getopt(spelled, "AbEHhiKklnSsVvu:g:D:p:", list(_LONG))
    short = {f"--{name.rstrip('=')}": letter for name, letter in _LONG.items()}
    return {short.get(name, name): value for name, value in found}, argv[len(argv) - len(rest) :]


def _environment(options: dict[str, str], command: list[str]) -> dict[str, str]:
    """Build the command's environment. Leading VAR=VALUE words are removed from `command`."""
    named = options.get("--keep", "").split(",")
    env = {
        name: value
        for name, value in os.environ.items()
        if name in (*_KEPT, *named) or name.startswith("LC_") or ("-E" in options and name not in _NEVER_KEPT)
    }
    if "-H" in options or "-i" in options:
        env.pop("HOME", None)
    while command and "=" in command[0] and command[0].partition("=")[0].isidentifier():
        name, _, env[name] = command.pop(0).partition("=")
    return env


def _run(options: dict[str, str], command: list[str], env: dict[str, str]) -> int:
    in_shell = "-i" in options or "-s" in options
    # Job control needs a terminal that the new session controls. Other programs get the caller's own, so
    # that they do not swallow what has been typed ahead.
    is_shell = os.path.basename(command[0]) in _SHELLS and "-c" not in command if command else True
    terminal = Terminal(*_size(), echo=_show) if is_shell and os.isatty(0) and os.isatty(1) else None
    user = options.get("-u", str(os.getuid()) if "-g" in options else "root").lstrip("#")
    params: dict[str, Any] = {
        "user": f"{user}:{options.get('-g', '').lstrip('#')}",
        "argv": ["-c", shlex.join(command)] if in_shell and command else command,
        "login": "-i" in options,
        "shell": "-s" in options,
        "env": env,
        "cwd": os.path.abspath(options.get("-D", ".")),
        "mark": resource.getrlimit(resource.RLIMIT_RSS)[0],
        "terminal": terminal and terminal.path,
        "token": os.urandom(16).hex(),
    }

    def pass_on(number: int, _: object = None) -> None:
        if terminal and number == signal.SIGWINCH:
            terminal.resize(*_size())
        local.call("sudo.signal", {"token": params["token"], "signal": number})

    def suspend(*_: object) -> None:
        pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)

    if terminal:
        terminal.keep_replica()
    stdio = [terminal.open_replica() if terminal and os.isatty(fd) else fd for fd in range(3)]
    connection = local.connect("sudo.run", params, [*stdio, os.pipe()[0]])
    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            wakeup.handle(number, pass_on)
    wakeup.handle(signal.SIGTSTP, suspend)
    if terminal:
        with _raw():
            _relay(terminal, connection, pass_on)
    else:
        for descriptor in (0, 1):  # or a pipeline would not see the command close its end
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        while not wakeup.wait([connection.fileno()])[0]:
            pass
    return int(local.answer(connection)["exit_code"])


def _size() -> tuple[int, int]:
    try:
        rows, cols = struct.unpack("HH", fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))[:4])
    except OSError:
        return 24, 80
    return rows, cols


def _show(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSANOW, modes)


def _relay(terminal: Terminal, answer: socket.socket, pass_on: Callable[[int], None]) -> None:
    """Copy between the caller's terminal and the command's until the guest agent answers."""
    typed, keyboard = b"", [0]
    while True:
        sources = [terminal.master, answer.fileno(), *(() if typed else keyboard)]
        readable, writable = wakeup.wait(sources, [terminal.master] if typed else [])
        with contextlib.suppress(BlockingIOError):
            if writable:
                typed = typed[terminal.write(typed) :]
            if terminal.master in readable:
                _show(os.read(terminal.master, 65536))
        if answer.fileno() in readable:
            with contextlib.suppress(OSError):
                for _ in range(64):  # a background job may never stop printing
                    _show(os.read(terminal.master, 65536))
            return
        if 0 in readable:
            with contextlib.suppress(OSError):
                typed = os.read(0, 4096)
            if not typed:
                keyboard = []
                pass_on(signal.SIGHUP)

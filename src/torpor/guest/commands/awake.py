"""Run a command, and keep this sandbox from falling asleep until it ends."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys

from .. import local


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor awake", usage="%(prog)s -- COMMAND…", description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    command = parser.parse_args(argv).command
    if not (command := command[1:] if command[:1] == ["--"] else command):
        parser.error("give a command")
    local.call("awake", {"pid": os.getpid(), "command": shlex.join(command)[:120]})
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and the command would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"torpor: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

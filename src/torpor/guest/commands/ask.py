"""Ask a person, and sleep until they decide."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from typing import Any, NoReturn

from .. import local, wakeup

_APPROVAL = "TORPOR_APPROVAL"  # tells the command which approval let it run
_EXIT_CODES = {"approved": 0, "denied": 10, "expired": 11, "stale": 12, "cancelled": 12, "pending": 13}


def _json(text: str) -> str:
    """Check the text and keep it, since parsing would round its numbers."""
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON ({error})") from None
    return text


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str] | None]:
    parser = argparse.ArgumentParser(
        prog="torpor ask",
        usage="%(prog)s QUESTION [options] [-- COMMAND...]",
        description=f"{__doc__} Prints their comment. If they approve, COMMAND runs, at most once.",
        epilog="Exits 0 if approved (or with COMMAND's code), 10 if denied, 11 if expired, 12 if stale, "
        "13 while pending.",
    )
    parser.add_argument("question")
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--guard", metavar="FILE", help="show this file; a change makes it stale", **many)
    parser.add_argument("--allow", metavar="HOST:PORT", help="open this while COMMAND runs", **many)
    parser.add_argument("--key", help="the same key names the same approval")
    parser.add_argument("--no-wait", action="store_true", help="stay awake, and exit 13 while pending")
    parser.add_argument(
        "--expires-in", "--expires", metavar="TIME", help="give up after this long, such as 2h"
    )
    parser.add_argument("--action", metavar="JSON", type=_json, help="details for the reviewer")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if "--" in argv and not command:
        parser.error("give a command after --")
    return options, command or None


def main(argv: list[str]) -> NoReturn:
    # The caller is waiting for this exit, and Python's orderly shutdown is slow after a restore.
    os._exit(_ask(argv))


def _ask(argv: list[str]) -> int:
    options, command = _parse(argv)
    try:
        folder = os.getcwd()
    except OSError:
        folder = "/"
    params = {name: getattr(options, name) for name in ("question", "allow", "key", "expires_in")}
    params |= {"action_text": options.action} if options.action else {}
    params |= {"command": command, "cwd": folder if command else None, "wait": not options.no_wait}
    params |= {"within": os.environ.get(_APPROVAL), "session": os.getsid(0), "pid": os.getpid()}
    params["guard"] = [os.path.join(folder, path) for path in options.guard]
    while True:
        with local.connect("ask", params) as connection:
            answer = local.answer(connection.dup())
            _report(answer, options.json)
            if not (answer["run"] and command):
                return (
                    _EXIT_CODES[answer["status"]] if answer["exit_code"] is None else int(answer["exit_code"])
                )
            code = _run(command, answer["id"])
            if not _report_end(connection, code):
                return code
        print(
            "torpor: a recovery has ended the command, which may have run; asking again",
            file=sys.stderr,
            flush=True,
        )


def _report_end(connection: socket.socket, code: int) -> bool:
    """Send the exit code, and return whether to ask again. The reply means that `--allow` has closed."""
    with contextlib.suppress(OSError, local.LocalError):
        connection.sendall(b"%d\n" % code)
        return bool(local.answer(connection)["again"])
    return False


def _report(answer: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(answer), flush=True)
        return
    if answer["comment"]:
        sys.stdout.buffer.write(answer["comment"].encode() + b"\n")
        sys.stdout.buffer.flush()
    if answer["status"] != "approved" or answer["reason"]:
        reason = f": {answer['reason']}" if answer["reason"] else ""
        print(f"torpor: approval {answer['id']} is {answer['status']}{reason}", file=sys.stderr, flush=True)


def _run(command: list[str], approval_id: str) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False, env=os.environ | {_APPROVAL: approval_id})
    except OSError as error:
        print(f"torpor: {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127 if isinstance(error, FileNotFoundError) else 126
    # A terminal sends the first two to the child as well.
    former = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        former[number] = wakeup.handle(number, lambda received, _: child.send_signal(received))
    former[signal.SIGCHLD] = wakeup.handle(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    while (code := child.poll()) is None:
        wakeup.wait()
    for number, handler in former.items():
        signal.signal(number, handler)
    return code if code >= 0 else 128 - code

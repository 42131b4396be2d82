"""exec, run, logs, ps, kill, shell and attach."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import torpor
from torpor.cli import output
from torpor.cli.app import Env, Json, Key, Labels, SandboxRef, Ttl, app, pairs
from torpor.cli.commands import sandboxes
from torpor.errors import InvalidError, NotFoundError, SetupError, TorporError
from torpor.units import parse_size

if TYPE_CHECKING:
    from torpor.sdk.blocking import Process

Words = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="One word is text for a shell; more are an argv.")
]
Cwd = Annotated[str | None, typer.Option("--cwd", "--workdir", "-w", metavar="FOLDER")]
User = Annotated[str | None, typer.Option("--user", "-u", help="Default: the image's user.")]
Timeout = Annotated[str | None, typer.Option(metavar="TIME", help="Kill it after this long, and exit 124.")]
Tty = Annotated[bool, typer.Option("--tty", "--pty", "-t", help="Give it a terminal.")]
Stdin = Annotated[
    bool | None,
    typer.Option("--stdin/--no-stdin", "-i/-n", help="Pass on the input. Default: unless it is a terminal."),
]
DetachKey = Annotated[
    str, typer.Option(metavar="KEY", help="Detaches, and leaves the process running; or `none`.")
]
ProcessRef = Annotated[
    str | None, typer.Argument(metavar="[PROCESS]", help="An id or a name. Default: the latest.")
]

_SHELL_CODES = {"command_not_found": 127, "command_not_executable": 126}


class CommandLast(TyperCommand):
    """Parses all that follows the command's first word as its arguments, with or without `--` before it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        valued = {name for each in options if not each.is_flag for name in each.opts}
        before, is_value = len(self.params) - len(options) - 1, False
        for index, word in enumerate(args):
            if word == "--":
                break
            if is_value or word.startswith("-"):
                is_value = not is_value and (
                    word in valued or (word[1:].isalpha() and f"-{word[-1]}" in valued)
                )
            elif (before := before - 1) < 0:
                if len(word.split()) == 1:  # a quoted script takes no arguments
                    args = [*args[:index], "--", *args[index:]]
                break
        return super().parse_args(ctx, args)


def _command(words: list[str]) -> str | list[str]:
    return words[0] if len(words) == 1 else words


def _run_in_foreground(
    sandbox: torpor.Sandbox, words: list[str], tty: bool, stdin: bool | None, as_json: bool, **options: Any
) -> int:
    from torpor.cli import foreground

    if tty and as_json:
        raise InvalidError("--json cannot report what a terminal shows; leave out --tty")
    try:
        if tty:
            process = _spawn_terminal(sandbox, _command(words), **options)
            return _attach(sandbox, process, "none", is_new=True, owner=True)
        piped = sys.stdin is not None and (_has_input() if stdin is None else stdin)
        return foreground.follow(sandbox, _command(words), piped=piped, as_json=as_json, **options)
    except TorporError as error:
        if as_json or error.code not in _SHELL_CODES:
            raise
        print(f"error: {output.printable(error)} [{error.code}]", file=sys.stderr)
        return _SHELL_CODES[error.code]


def _has_input() -> bool:
    return not os.isatty(0) and not os.path.samestat(os.fstat(0), os.stat(os.devnull))


def _require_terminals() -> None:
    if sys.platform == "win32":  # it has no termios
        raise SetupError("Torpor cannot open a terminal on Windows; run this in WSL 2", code="linux_needed")


def _spawn_terminal(
    sandbox: torpor.Sandbox, command: str | list[str] | None, env: dict[str, str], **options: Any
) -> Process:
    _require_terminals()
    from torpor.cli import terminal
    from torpor.sdk.terminal import terminal_env

    rows, cols = terminal.size()
    known = terminal_env(os.environ.get("TERM", ""))
    return sandbox.spawn(command, pty=True, rows=rows, cols=cols, env=known | env, **options)


def _attach(sandbox: torpor.Sandbox, process: Process, key: str, **options: bool) -> int:
    _require_terminals()
    from torpor.cli import foreground, terminal

    detach_key = terminal.parse_key(key)
    if detach_key and process.last_info.pty and os.isatty(0):
        terminal.tell(f"{key} detaches")
    if ending := terminal.attach(process, detach_key, **options):
        return foreground.exit_code(ending)
    if options.get("owner"):
        process.kill(signal.SIGHUP)
        return 128 + signal.SIGHUP
    terminal.tell(f"detached; come back with `torpor attach {sandbox.name or sandbox.id} {process.id}`")
    return 0


@app.command("exec", cls=CommandLast)
def exec_(
    sandbox: SandboxRef,
    command: Words,
    cwd: Cwd = None,
    env: Env = None,
    user: User = None,
    timeout: Timeout = None,
    tty: Tty = False,
    stdin: Stdin = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print its id and return at once.")] = False,
    name: Annotated[str | None, typer.Option(help="Name the process. Implies --detach.")] = None,
    service: Annotated[
        bool, typer.Option("--service", help="Restart it whenever it ends. Implies --detach.")
    ] = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Run a command in a sandbox, and exit with its exit code."""
    options: dict[str, Any] = {"cwd": cwd, "env": pairs(env, "--env"), "user": user, "timeout": timeout}
    found = torpor.Sandbox.get(sandbox)
    if detach or service or name:
        process = found.spawn(_command(command), name, tty, service, idempotency_key=key, **options)
        return output.report(process, as_json, process.id)
    raise typer.Exit(_run_in_foreground(found, command, tty, stdin, as_json, idempotency_key=key, **options))


@app.command(cls=CommandLast)
def run(
    command: Words,
    image: sandboxes.Image = None,
    checkpoint: sandboxes.FromCheckpoint = None,
    name: str | None = None,
    runtime: sandboxes.Runtime = None,
    cpus: sandboxes.Cpus = None,
    memory: sandboxes.Memory = None,
    disk: sandboxes.Disk = None,
    env: Env = None,
    labels: Labels = None,
    egress: sandboxes.Egress = None,
    secrets: sandboxes.Secrets = None,
    volumes: sandboxes.Volumes = None,
    mounts: sandboxes.Mounts = None,
    ttl: Ttl = None,
    cwd: Cwd = None,
    user: User = None,
    timeout: Timeout = None,
    tty: Tty = False,
    stdin: Stdin = None,
    keep: Annotated[bool, typer.Option("--keep/--rm", help="Keep the sandbox afterwards.")] = False,
    as_json: Json = False,
) -> None:
    """Create a sandbox, run a command in it, and remove it."""
    options = sandboxes.settings(image=image, checkpoint=checkpoint, runtime=runtime, cpus=cpus, ttl=ttl)
    options |= sandboxes.settings(memory=memory, disk=disk, env=env, labels=labels)
    options |= sandboxes.settings(egress=egress, secrets=secrets, volumes=volumes, mounts=mounts)
    # A signal that comes while the sandbox is being made or removed must not leave it behind.
    received: list[int] = []
    for number in signal.Signals:  # by name, since Windows has no SIGHUP
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: _defer_signal(received, number))
    sandbox = torpor.Sandbox.create(name=name, **options)
    try:
        if received:
            raise typer.Exit(128 + received[0])
        code = _run_in_foreground(
            sandbox, command, tty, stdin, as_json, cwd=cwd, env={}, user=user, timeout=timeout
        )
    finally:
        if keep:
            print(f"torpor: sandbox {sandbox.id} is kept", file=sys.stderr)
        else:
            sandbox.terminate()
    raise typer.Exit(code)


def _defer_signal(received: list[int], number: int) -> None:
    if received:
        raise SystemExit(128 + number)
    received.append(number)


def _find_process(sandbox: torpor.Sandbox, reference: str | None, *, attachable: bool = False) -> Process:
    if reference is not None:
        return sandbox.process(reference)
    found = sandbox.processes()
    if attachable:
        found = [each for each in found if each.last_info.pty and each.last_info.state != "exited"]
    if not found:
        advice = "no terminal is open; `torpor shell` opens one" if attachable else "nothing has run in it"
        raise NotFoundError(advice, code="process_not_found", sandbox_id=sandbox.id)
    return max(reversed(found), key=lambda each: each.last_info.background)


@app.command()
def logs(
    sandbox: SandboxRef,
    process: ProcessRef = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the process exits.")] = False,
    offset: Annotated[int, typer.Option(help="Begin at this byte.")] = 0,
    last: Annotated[str | None, typer.Option(metavar="SIZE", help="Only this much, such as 4K.")] = None,
    as_json: Json = False,
) -> None:
    """Print a process's output."""
    import base64
    import codecs

    from torpor.cli.foreground import show

    expected = -max(1, parse_size(last)) if last else offset
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    for chunk in _find_process(torpor.Sandbox.get(sandbox), process).output(expected, follow=follow):
        if 0 <= expected < chunk.offset:
            print(f"torpor: {chunk.offset - expected} bytes of output are no longer kept", file=sys.stderr)
        expected = chunk.offset + len(chunk.data)
        if as_json:
            text, data = decoders[chunk.stream].decode(chunk.data), base64.b64encode(chunk.data).decode()
            output.print_json({"stream": chunk.stream, "offset": chunk.offset, "text": text, "base64": data})
        else:
            show(chunk)


@app.command()
def ps(
    sandbox: SandboxRef,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Finished ones too.")] = False,
    as_json: Json = False,
) -> None:
    """List the processes that were started in a sandbox."""
    found = [each.last_info for each in torpor.Sandbox.get(sandbox).processes()]
    found = [each for each in found if everything or each.state != "exited"]
    if as_json:
        return output.print_json(found)
    rows = [
        (
            *(each.id, each.name, each.pid, each.user),
            "service" if each.service else "terminal" if each.pty else None,
            f"exited {each.exit_code}" if each.state == "exited" else each.state,
            (each.command if isinstance(each.command, str) else shlex.join(each.command))[:80] or "(shell)",
        )
        for each in found
    ]
    output.table(("ID", "NAME", "PID", "USER", "KIND", "STATE", "COMMAND"), rows)


@app.command()
def kill(
    sandbox: SandboxRef,
    process: Annotated[str, typer.Argument(metavar="PROCESS", help="An id or a name.")],
    name: Annotated[str, typer.Option("--signal", "-s", help="A name or a number.")] = "KILL",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Signal a process. KILL, TERM and INT also end a service for good."""
    found = torpor.Sandbox.get(sandbox).process(process)
    found.kill(name, idempotency_key=key)
    output.report(info := found.info(), as_json, f"{info.id} is {info.state}")


@app.command()
def shell(
    sandbox: SandboxRef,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    name: Annotated[str | None, typer.Option(help="Name it, or join the one that has this name.")] = None,
    cwd: Cwd = None,
    env: Env = None,
    user: User = None,
    detach_key: DetachKey = "ctrl-]",
) -> None:
    """Open a terminal in a sandbox."""
    from torpor.cli.terminal import parse_key

    parse_key(detach_key)
    found, words = torpor.Sandbox.get(sandbox), _command(command) if command else None
    try:
        process, is_new = (
            _spawn_terminal(found, words, pairs(env, "--env"), name=name, cwd=cwd, user=user),
            True,
        )
    except TorporError as error:
        if error.code != "process_name_taken" or name is None:
            raise
        process, is_new = found.process(name), False
    raise typer.Exit(_attach(found, process, detach_key, is_new=is_new))


@app.command()
def attach(sandbox: SandboxRef, process: ProcessRef = None, detach_key: DetachKey = "ctrl-]") -> None:
    """Join a terminal that is open, with its scrollback. Several viewers can share one."""
    found = torpor.Sandbox.get(sandbox)
    raise typer.Exit(_attach(found, _find_process(found, process, attachable=True), detach_key))

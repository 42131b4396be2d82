"""ssh, ssh-config and forward."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import Annotated

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, SandboxRef, app
from torpor.cli.commands.processes import CommandLast, Tty, User
from torpor.errors import InvalidError, SetupError, TorporError

_PORTS = re.compile(r"(?:(\d{1,5}):)?(\d{1,5})", re.ASCII)
_SERVER_SETTINGS = ("TORPOR_URL", "TORPOR_API_KEY", "TORPOR_CA_FILE", "TORPOR_HOME")


def _report(error: TorporError) -> None:
    end = "\r\n" if sys.stderr.isatty() else "\n"  # ssh may have put the terminal in raw mode
    print(f"torpor: {output.printable(error)} [{error.code}]", end=end, file=sys.stderr, flush=True)


@app.command(cls=CommandLast)
def ssh(
    sandbox: SandboxRef,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="One word is text for a shell; more are an argv."),
    ] = None,
    user: User = None,
    tty: Tty = False,
) -> None:
    """Log in to a sandbox with this machine's ssh, or run a command there. The image needs no sshd."""
    from torpor.ssh import config

    if (program := shutil.which("ssh")) is None:
        message = "this machine has no ssh; install OpenSSH's client, or use `torpor shell`"
        raise SetupError(message, code="ssh_missing")
    options = config.options() | ({"User": user} if user else {})
    argv = [program, "-F", os.devnull, *(f"-o{name}={value}" for name, value in options.items())]
    argv += [*(["-tt"] if tty else []), "--", torpor.Sandbox.get(sandbox).id + config.SUFFIX]
    if command:
        argv.append(command[0] if len(command) == 1 else shlex.join(command))
    if sys.platform == "win32":  # its exec returns at once
        raise typer.Exit(subprocess.call(argv))
    os.execv(program, argv)


@app.command("ssh-config")
def ssh_config(
    install: Annotated[bool, typer.Option("--install", help="Put it in ~/.ssh/config.")] = False,
) -> None:
    """Print the configuration with which ssh, scp, rsync, git and editors reach `NAME.torpor`."""
    from torpor.config import config_file
    from torpor.ssh import config

    if not install:
        return print(config.block(), end="")
    changed = config.install(path := config.user_file())
    print(f"{path} {'now has' if changed else 'already has'} Torpor's block; try `ssh NAME{config.SUFFIX}`")
    if exported := [name for name in _SERVER_SETTINGS if os.environ.get(name)]:
        advice = f"an editor may start without {' and '.join(exported)}; settings in {config_file()} reach it"
        print(f"torpor: {advice}", file=sys.stderr)


@app.command("ssh-proxy", hidden=True)
def ssh_proxy(host: str) -> None:
    """Serve SSH for NAME.torpor on standard input and output. ssh runs this as its ProxyCommand."""
    import asyncio

    from torpor.ssh import config, proxy

    name = host[: -len(config.SUFFIX)] if host.lower().endswith(config.SUFFIX) else host
    asyncio.run(proxy.serve(name, _report))


def _port_pair(text: str) -> tuple[int, int]:
    if found := _PORTS.fullmatch(text.strip()):
        local, port = int(found[1] or found[2]), int(found[2])
        if local < 65536 and 0 < port < 65536:
            return local, port
    message = f"{text[:80]!r} is not PORT or LOCAL:PORT; use numbers from 1 to 65535, as in 15432:5432"
    raise InvalidError(message, code="invalid_port")


@app.command()
def forward(
    sandbox: SandboxRef,
    ports: Annotated[
        list[str],
        typer.Argument(metavar="[LOCAL:]PORT...", help="LOCAL is PORT unless given, and 0 picks a free one."),
    ],
    as_json: Json = False,
) -> None:
    """Serve ports of a sandbox on this machine's loopback, until Ctrl-C."""
    import asyncio

    from torpor.cli import forwarding

    def ready(local: int, port: int) -> None:
        line = f"{forwarding.ADDRESS}:{local} leads to port {port} of {sandbox}"
        output.report({"address": forwarding.ADDRESS, "local_port": local, "port": port}, as_json, line)
        sys.stdout.flush()

    asyncio.run(forwarding.serve(sandbox, [_port_pair(each) for each in ports], ready, _report))

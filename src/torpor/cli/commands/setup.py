"""setup and doctor."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from torpor import config
from torpor.cli import output
from torpor.cli.app import Json, app
from torpor.errors import TorporError

if TYPE_CHECKING:
    from torpor.cli.checks import Outcome
    from torpor.sdk.client import Client
    from torpor.toolchain import Effort

Runtimes = Annotated[
    list[str] | None, typer.Option("--runtime", metavar="NAME", help="Default: gvisor. Can be repeated.")
]


@app.command()
def setup(
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask nothing, and use sudo if the host needs a change.")
    ] = False,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Take the runtime's newest release, for new sandboxes.")
    ] = False,
    runtimes: Runtimes = None,
    as_json: Json = False,
) -> None:
    """Prepare this host, once. It obtains the runtime, builds the base image and tests a sandbox."""
    from torpor.toolchain.cache import Effort, announce_setup

    effort = Effort.UPGRADE if upgrade else Effort.SETUP
    outcomes = _try_all(runtimes or (), lambda outcome: _run_fix(outcome, yes=yes), effort, quiet=as_json)
    announce_setup(config.cache())
    _conclude(outcomes, as_json, "Torpor is ready. Try: torpor demo")


@app.command()
def doctor(runtimes: Runtimes = None, as_json: Json = False) -> None:
    """Check this host, and print the fix for what fails. It downloads nothing."""
    from torpor.toolchain.cache import Effort, read_only

    if url := config.text("url"):
        outcomes = [*_try_servers(), *(exposed := _plain_http_warnings(url))]
        for outcome in () if as_json else outcomes:
            _show(outcome)
        if exposed:
            return _conclude(outcomes, as_json, "The server answers, but your key travels in the clear.")
        if any(each.status == "warning" for each in outcomes):
            return _conclude(outcomes, as_json, "Only some of the hosts answer.")
    else:
        with read_only():
            outcomes = _try_all(runtimes or (), lambda _: False, Effort.USUAL, quiet=as_json)
    _conclude(outcomes, as_json, "Everything works.")


def _try_servers() -> list[Outcome]:
    """Try each host by itself, since an ordinary call skips those that fail. Some may be down in a fleet."""
    from torpor.cli.checks import Outcome
    from torpor.sdk.client import connect

    try:
        client = connect(blocking=True)
    except TorporError as error:
        return [Outcome("server", "failed", str(error), error.code)]
    outcomes = [_try_server(client.only(each)) for each in client.endpoints]
    if all(each.status == "failed" for each in outcomes):
        return outcomes
    down = ("connection_lost", "daemon_stopping", "database_unavailable")
    return [replace(each, status="warning") if each.code in down else each for each in outcomes]


def _try_server(client: Client) -> Outcome:
    from torpor.cli.checks import Outcome
    from torpor.sdk.transport import finish

    try:
        who = finish(client.json("GET", "/whoami", timeout=30))
    except TorporError as error:
        return Outcome("server", "failed", str(error), error.code)
    url = f"unix://{client.endpoint.socket}" if client.endpoint.socket else client.endpoint.url
    return Outcome("server", "ok", f"{url} takes you as {who['role']} in the project {who['project']}")


def _plain_http_warnings(urls: str) -> list[Outcome]:
    from torpor.cli.checks import Outcome

    advice = "unless a VPN covers the whole way, start the server without --no-tls and write https://"
    return [
        Outcome("encryption", "warning", f"your key goes to {url} in the clear; {advice}", "no_tls")
        for url in (re.sub("//.*@", "//", each.strip()) for each in urls.split(","))  # without a password
        if url.lower().startswith("http://") and not _is_loopback(url)
    ]


def _is_loopback(url: str) -> bool:
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None, type=socket.SOCK_STREAM)
        addresses = [ipaddress.ip_address(each[4][0]) for each in found]
    except (OSError, ValueError):
        return False
    return all(each.is_loopback or each.is_unspecified for each in addresses)


def _try_all(
    runtimes: Sequence[str], run_fix: Callable[[Outcome], bool], effort: Effort, *, quiet: bool
) -> list[Outcome]:
    from torpor.sdk.local import require_linux

    require_linux()
    from torpor.cli import checks
    from torpor.cli.progress import showing

    home, cache = config.home(), config.cache()
    outcomes: list[Outcome] = []
    for check in checks.chosen([name.lower() for name in runtimes]):
        passed = {each.name for each in outcomes if each.status == "ok"}
        tried: set[str | None] = {None}
        while True:
            with showing(check.name) as progress:
                outcome = checks.attempt(check, checks.CheckContext(home, cache, progress, effort), passed)
            # One check can lack several things, which show one after another.
            if outcome.status != "failed" or outcome.fix in tried or not run_fix(outcome):
                break
            tried.add(outcome.fix)
        outcomes.append(outcome)
        if not quiet:
            _show(outcome)
    return outcomes


def _run_fix(outcome: Outcome, *, yes: bool) -> bool:
    """Run the fix if the user agrees, and return whether it succeeded."""
    if not yes and not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"{output.printable(outcome.detail)}. The fix is:\n  {outcome.fix}", file=sys.stderr)
    if not yes and not typer.confirm("Run it?", err=True):
        return False
    # Root may have no sudo, and with --yes sudo must not ask for a password.
    sudo = '"$@"' if os.geteuid() == 0 else f'command sudo {"-n" if yes else ""} "$@"'
    script = f"sudo() {{ {sudo}; }}; {outcome.fix}"
    return subprocess.run(["/bin/sh", "-c", script], stdout=sys.stderr).returncode == 0


def _show(outcome: Outcome) -> None:
    colour = {"ok": "green", "warning": "yellow", "failed": "red"}.get(outcome.status)
    status = typer.style(f"{outcome.status:8}", fg=colour)
    typer.echo(f"{status}{outcome.name:17} {output.printable(outcome.detail)}")
    if outcome.fix:
        typer.echo(f"{'':8}fix: {outcome.fix}")


def _conclude(outcomes: list[Outcome], as_json: bool, success: str) -> None:
    failed = [each for each in outcomes if each.status == "failed"]
    if as_json:
        checks = [vars(each) | {"ok": each.status == "ok"} for each in outcomes]
        output.print_json({"ok": not failed, "checks": checks})
    elif not failed:
        print(success)
    if failed:
        first = failed[0]
        line = f"{first.name}: {first.detail}" + (f". Run: {first.fix}" if first.fix else "")
        print(f"error: {output.printable(line)} [{first.code}]", file=sys.stderr)
        raise typer.Exit(1)

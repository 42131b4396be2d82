"""daemon install."""

from __future__ import annotations

import subprocess
import sys
from typing import Annotated

import typer

from torpor.cli import output
from torpor.cli.app import Json
from torpor.cli.commands.daemon import daemon
from torpor.errors import SetupError

_TO_START = "systemctl --user daemon-reload && systemctl --user enable --now torpor"
_TOO_LITTLE_TIME = """\
warning: at a shutdown this host gives your services {limit}, which may not do to save their memory. As root:
  mkdir -p /etc/systemd/system/user@.service.d
  printf '[Service]\\nTimeoutStopSec=150\\n' > /etc/systemd/system/user@.service.d/torpor.conf
  systemctl daemon-reload"""


@daemon.command()
def install(
    now: Annotated[
        bool, typer.Option("--now", help="Also enable the unit, and start or restart it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a systemd user unit that runs the daemon with the present settings."""
    from torpor.sdk.local import require_linux

    require_linux()
    from torpor import durable
    from torpor.daemon import systemd, systemd_unit

    path = systemd_unit.path()
    path.parent.mkdir(parents=True, exist_ok=True)
    durable.write(path, systemd_unit.text().encode(), mode=0o600)
    if now:
        for arguments in (["daemon-reload"], ["enable", systemd_unit.NAME], ["restart", systemd_unit.NAME]):
            _systemctl(arguments)
    if limit := systemd.short_stop_limit():
        print(_TOO_LITTLE_TIME.format(limit=limit), file=sys.stderr)
    if as_json:
        return output.print_json({"path": str(path), "unit": systemd_unit.NAME, "started": now})
    print(f"wrote {output.printable(path)}")
    print("the service is running" if now else f"To start it: {_TO_START}")
    print("To keep it and its sandboxes while you are logged out: loginctl enable-linger")


def _systemctl(arguments: list[str]) -> None:
    try:
        done = subprocess.run(["systemctl", "--user", *arguments], capture_output=True, text=True)
        problem = done.returncode and (done.stderr.strip() or f"status {done.returncode}")
    except OSError as error:
        problem = str(error)
    if problem:
        raise SetupError(
            f"the unit is written, but `systemctl --user {arguments[0]}` failed ({problem}); "
            f"in a login session of this user, run: {_TO_START}",
            code="no_systemd",
        )

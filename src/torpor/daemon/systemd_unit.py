"""The systemd user unit that keeps a daemon running."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from torpor import config

NAME = "torpor.service"

# A service inherits nothing from the shell that installs it.
_CARRIED = re.compile(
    r"TORPOR_(?!(URL|API_KEY|CA_FILE|FAULTS|TEST_\w*)$)\w+|AWS_\w+|(?i:(https?|all|no)_proxy)"
    r"|PATH|PYTHONPATH|XDG_CONFIG_HOME|SSL_CERT_(FILE|DIR)",
    re.ASCII,
)
_TEMPLATE = """\
# Written by `torpor daemon install`. Keep your own changes in `systemctl --user edit torpor`.
[Unit]
Description=Torpor sandboxes

[Service]
{environment}
# A client may have started a daemon of its own. This one adopts its sandboxes.
ExecStartPre={torpor} daemon stop
ExecStart={torpor} serve
Restart=on-failure
RestartSec=2
TimeoutStartSec=150
TimeoutStopSec=150
# Sandboxes outlive the daemon, and the daemon outlives a sandbox that runs out of memory.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=default.target
"""


def path() -> Path:
    return config.xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd" / "user" / NAME


def text() -> str:
    """The unit for this Python, home and environment. It may hold secrets."""
    env = {name: value for name, value in os.environ.items() if value and _CARRIED.fullmatch(name)}
    env = config.with_absolute_paths(env)
    env |= {"TORPOR_HOME": str(config.home()), "TORPOR_CACHE": str(config.cache())}
    lines = (f"Environment={_quoted(f'{name}={value}')}" for name, value in sorted(env.items()))
    python = sys.executable
    if not re.fullmatch(r"[\w/.+-]+", python, re.ASCII):
        # systemd refuses a program whose path has a quote or a backslash, and takes any as an argument.
        python = f"""/bin/sh -c 'exec "$$@"' torpor {_quoted(python.replace("$", "$$"))}"""
    return _TEMPLATE.format(environment="\n".join(lines), torpor=f"{python} -m torpor")


def _quoted(value: str) -> str:
    """One word of a unit file, in which `%` starts a specifier and a backslash a C escape."""
    escaped = re.sub(r'[\\"]', r"\\\g<0>", value).replace("%", "%%")
    return '"' + re.sub("[\0-\x1f\x7f\udc80-\udcff]", lambda m: f"\\x{ord(m[0]) & 0xFF:02x}", escaped) + '"'

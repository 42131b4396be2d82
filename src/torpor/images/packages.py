"""The commands behind the `apt`, `pip` and `npm` steps. Names travel as arguments, never as shell text."""

from __future__ import annotations

import re

from torpor.images.recipe import Install, Run

_APT = """set -e
apt_install() {
    command -v apt-get >/dev/null || { echo "this image has no apt-get to install $1" >&2; exit 127; }
    export DEBIAN_FRONTEND=noninteractive
    apt-get -q -o APT::Update::Error-Mode=any update
    apt-get -q -y -o Dpkg::Use-Pty=0 --no-install-recommends install "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}
"""
_SCRIPTS = {
    "apt": 'apt_install "$@"',
    "pip": """python3 -m pip --version >/dev/null 2>&1 || apt_install python3-pip
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_USER=0
python3 -m pip install --no-cache-dir --no-input "$@"
""",
    "npm": """command -v npm >/dev/null || apt_install npm
cache=$(mktemp -d)
npm install --global --no-fund --no-audit --no-update-notifier --cache "$cache" "$@"
rm -rf "$cache"
""",
}
_UNKNOWN = re.compile(
    r"Unable to locate package (\S+)|Package '(\S+)' has no installation candidate"
    r"|Version '\S+' for '(\S+)' was not found|No matching distribution found for (\S+)"
    r"|404 +'(\S+)' is not in|No matching version found for (\S+)\."
)
# pip says that a package is unknown when it could not ask.
_UNREACHABLE = re.compile(r"Retrying \(Retry\(total=0|Could not fetch URL")


def command(step: Install) -> Run:
    # No Debian name holds a space, while pip's and npm's version ranges may.
    names = " ".join(step.packages).split() if step.kind == "apt" else step.packages
    return Run(command=["/bin/sh", "-c", _APT + _SCRIPTS[step.kind], step.kind, *names], user="root")


def unknown(output: str) -> list[str]:
    """The packages that a failed step's output says do not exist.

    Exit codes do not tell this failure from others.
    """
    found = [] if _UNREACHABLE.search(output) else _UNKNOWN.findall(output)
    return list(dict.fromkeys("".join(groups) for groups in found))

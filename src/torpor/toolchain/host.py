"""Checks of what Torpor needs from the host's kernel and disk. Each tries the thing, and names the fix."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain.cache import key_for

BUILD_BYTES = 2 << 30

_SYSCTL = Path("/proc/sys")
_NEW_NETWORK = 0x40000000
_IN_NAMESPACES = """
import os, runpy, sys
try:
    runpy.run_path(sys.argv[1])["become_root"](int(sys.argv[2]))
except OSError as error:
    sys.exit(str(error))
os.execv("/bin/sh", ["sh", "-ec", *sys.argv[3:]])
"""
_RULES = (
    "table ip probe { chain guest { type nat hook prerouting priority -100; "
    "meta l4proto tcp redirect to :1; }; }"
)
_MODULES = {"no_veth": "veth", "no_nftables": "nf_tables nft_chain_nat nft_redir"}
_NO_SWITCH = (
    "In a container, start it with --privileged. Under systemd, drop RestrictNamespaces= from the unit. "
    "Otherwise use a kernel built with CONFIG_USER_NS"
)


def try_user_namespaces() -> None:
    if problem := _in_namespaces("true"):
        advice, _command = _user_namespace_fix()
        raise _lacking("no_user_namespaces", f"cannot use a user namespace ({problem}). {advice}")


def try_veth(ip: Path) -> None:
    if problem := _in_namespaces('"$0" link add one type veth peer name two', ip):
        raise _lacking("no_veth", f"cannot make a veth pair ({problem}). The kernel needs CONFIG_VETH")


def try_nftables(nft: Path) -> None:
    if problem := _in_namespaces('"$0" "$1"', nft, _RULES):
        options = "CONFIG_NF_TABLES_IPV4, CONFIG_NFT_NAT and CONFIG_NFT_REDIR"
        raise _lacking(
            "no_nftables", f"cannot redirect with nftables ({problem}). The kernel needs {options}"
        )


def require_space(folder: Path, needed: int) -> int:
    """Raise unless the disk of `folder` has `needed` bytes free. Returns the bytes that are free."""
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise SetupError(
            f"the disk that holds {folder} has {free >> 20} MiB free and needs {needed >> 20}; "
            "free some space, or set TORPOR_HOME and TORPOR_CACHE to folders on another disk",
            code="host_disk_full",
            retryable=True,
        )
    return free


def fix_command(code: str) -> str | None:
    """The shell command that mends the error with this code, if one does.

    The error's message ends with it too.
    """
    if modules := _MODULES.get(code):
        keep = f"printf '%s\\n' {modules} | sudo tee /etc/modules-load.d/torpor-{modules.split()[0]}.conf"
        return f"sudo modprobe -a {modules} && {keep}"
    return _user_namespace_fix()[1] if code == "no_user_namespaces" else None


def _lacking(code: str, message: str) -> SetupError:
    command = fix_command(code)
    return SetupError(f"{message}. Run: {command}" if command else message, code=code)


def _user_namespace_fix() -> tuple[str, str | None]:
    for name, wanted in (("user.max_user_namespaces", 65536), ("kernel.unprivileged_userns_clone", 1)):
        if _sysctl(name) == "0":
            keep = f"echo {name}={wanted} | sudo tee -a /etc/sysctl.d/99-torpor.conf"
            return f"The setting {name} forbids them", f"sudo sysctl {name}={wanted} && {keep}"
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        return "AppArmor keeps them from programs that have no profile", _apparmor_command()
    return _NO_SWITCH, None


def _apparmor_command() -> str:
    """The command that installs an AppArmor profile to allow this Python user namespaces.

    AppArmor knows a program by its real path. What this Python starts inherits its profile.
    """
    python = os.path.realpath(sys.executable)
    # A host may have several Pythons that run Torpor, and each needs a profile of its own.
    name = key_for("torpor", python)
    pattern = re.sub(r'[\\"*?\[\]{}^]', r"\\\g<0>", python)
    lines = shlex.join(
        ["abi <abi/4.0>,", f'profile {name} "{pattern}" flags=(unconfined) {{', "  userns,", "}"]
    )
    file = f"/etc/apparmor.d/{name}"
    return f"printf '%s\\n' {lines} | sudo tee {file} && sudo apparmor_parser -r {file}"


def _sysctl(name: str) -> str | None:
    try:
        return (_SYSCTL / name.replace(".", "/")).read_text().strip()
    except OSError:
        return None


def _in_namespaces(script: str, *arguments: str | Path) -> str | None:
    """Run a shell script as the root of new user and network namespaces. Returns why it failed, if it did."""
    jail = Path(__file__).with_name("jail.py")
    command = [sys.executable, "-IS", "-c", _IN_NAMESPACES, str(jail), str(_NEW_NETWORK), script]
    try:
        result = subprocess.run([*command, *arguments], capture_output=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "no answer in 60 s"
    if result.returncode == 0:
        return None
    return result.stderr.decode(errors="replace").strip().partition("\n")[0] or f"status {result.returncode}"

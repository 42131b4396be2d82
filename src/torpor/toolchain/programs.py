"""Programs that Torpor runs on the host: the host's own, else Debian's build, unpacked into the cache."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain import debian
from torpor.toolchain.cache import Progress, ensure, key_for, remove, silent

# Each program's package, and its place in that package.
PROGRAMS = {
    "ip": ("iproute2", "bin/ip"),
    "mkfs.erofs": ("erofs-utils", "usr/bin/mkfs.erofs"),
    "nft": ("nftables", "usr/sbin/nft"),
    "nsenter": ("util-linux", "usr/bin/nsenter"),
    "skopeo": ("skopeo", "usr/bin/skopeo"),
}

_INSTALLERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "pacman": "pacman -S",
    "zypper": "zypper install",
    "apk": "apk add",
}


def on_host(name: str) -> Path | None:
    # Debian leaves the sbin folders off an ordinary user's PATH.
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    return Path(found).absolute() if found else None


def ensure_program(cache: Path, name: str, progress: Progress | None = None) -> Path:
    """The path by which to run `name`. One that is not in `PROGRAMS` must be on the host."""
    if found := on_host(name):
        return found
    if name not in PROGRAMS:
        raise SetupError(f"{name} is missing; run: {install_command(name)}", code="program_missing")
    try:
        return fetch_program(cache, name, progress or silent)
    except SetupError as error:
        if error.code == "not_set_up":
            raise
        raise SetupError(
            f"{name} is missing, and {error}. Or run: {install_command(PROGRAMS[name][0])}",
            code="program_missing",
            retryable=error.retryable,
        ) from error


def fetch_program(cache: Path, name: str, progress: Progress) -> Path:
    package, program = PROGRAMS[name]

    def build(work: Path) -> Path:
        tree = work / "tree"
        archive = debian.Archive(progress)
        archive.unpack(archive.select([package], follow="lib|zlib"), tree)
        remove(tree / "usr/share")
        loader = debian.library_folders(Path())[0] / debian.machine().loader
        libraries = shlex.quote(debian.library_path(program))
        (tree / name).write_text(
            f'#!/bin/sh\nexec "${{0%/*}}/{loader}" --library-path {libraries} "${{0%/*}}/{program}" "$@"\n'
        )
        (tree / name).chmod(0o755)
        return tree

    return ensure(cache, key_for(name, debian.SUITE, debian.machine().debian), build, progress).path / name


def install_command(package: str) -> str:
    manager = next((name for name in _INSTALLERS if on_host(name)), "apt-get")
    return (
        f"sudo {_INSTALLERS[manager]} {'iproute' if (manager, package) == ('dnf', 'iproute2') else package}"
    )

"""Host programs that Torpor runs: the host's own, else Debian's build in the cache."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain.cache import Progress

_PACKAGES = {"mkfs.erofs": "erofs-utils", "nft": "nftables", "ip": "iproute2", "nsenter": "util-linux"}


def ensure_program(cache: Path, name: str, progress: Progress | None = None) -> Path:
    """The path by which to run `mkfs.erofs`, `nft`, `ip` or `nsenter`."""
    if found := shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"):
        return Path(found)
    raise SetupError(f"{name} is missing; install {_PACKAGES.get(name, name)}", code="program_missing")

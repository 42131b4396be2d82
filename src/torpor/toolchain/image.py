"""Debian images, `base` among them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from torpor.toolchain import debian
from torpor.toolchain.cache import Artifact, Progress, ensure, key_for, silent
from torpor.toolchain.erofs import make_erofs
from torpor.toolchain.process import run

BASE_PACKAGES = (
    *("bash", "ca-certificates", "curl", "git", "netbase", "procps"),
    *("python-is-python3", "python3", "python3-pip", "python3-venv"),
)

_RECIPE = 1
_FINISH = r"""
useradd --uid 1000 --user-group --create-home --shell /bin/bash user
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' > /etc/pip.conf
echo sandbox > /etc/hostname
: > /etc/resolv.conf
printf '127.0.0.1\tlocalhost\n::1\tlocalhost\n' > /etc/hosts
"""


def ensure_base(cache: Path, progress: Progress | None = None) -> Artifact:
    return build_debian_image(cache, "base", BASE_PACKAGES, progress)


def build_debian_image(
    cache: Path, name: str, packages: Sequence[str], progress: Progress | None = None, *, script: str = ""
) -> Artifact:
    """A minimal Debian with `packages` and the user `user`. `script` runs last, in `sh -e`, as its root."""
    report = progress or silent

    def build(work: Path) -> Path:
        tree = work / "tree"
        hook = f'--customize-hook=chroot "$1" sh -ec {shlex.quote(_FINISH + script)}'
        options = ["--variant=minbase", f"--include={','.join(packages)}", "--dpkgopt=force-unsafe-io", hook]
        run(f"build the image {name}", ["mmdebstrap", *options, debian.SUITE, tree], on_line=report)
        make_erofs(cache, tree, work / "image")
        return work / "image"

    key = key_for(f"image-{name}", _RECIPE, debian.machine().debian, sorted(packages), script)
    return ensure(cache, key, build, report)

"""What a build of runsc is and offers, and what is known against it."""

from __future__ import annotations

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torpor.errors import SetupError

PROGRAM, SIDECARS = "runsc", "gvisor-bin"
FIRST_SOUND = "20260831.0"  # the first release without any of the `flaws`

_NEEDED_FLAGS = ("net-disconnect-ok", "ignore-cgroups", "overlay2")
# Releases from the first date up to but not including the second.
_BAD = (
    ("20241104", "20241105", "it can restore no checkpoint that Torpor writes"),
    ("20250611", "20250804", "it kills programs at random with SIGSYS on Linux 6.11 and later"),
)
_FLAWS = (
    (FIRST_SOUND, "a guest can run code in gVisor's kernel (CVE-2026-95702)"),
    ("20260427", "signals can corrupt vector registers on Intel CPUs with AMX"),
    ("20240730", "each save fails a blocked accept or recv with EINTR"),
)
_SIDECAR_FLAG, _SIDECARS_SINCE = "sidecar-release-enforcement-policy", "20260721.0"


@dataclass(frozen=True)
class Build:
    version: str  # such as 20240729.0; empty if it does not say, as one that is built from source may not
    flags: frozenset[str]
    restore_flags: frozenset[str]

    def is_at_least(self, release: str) -> bool:
        """Whether it has what came with that release. Without a version, its flags give a lower bound."""
        return (self.version or (_SIDECARS_SINCE if _SIDECAR_FLAG in self.flags else "")) >= release

    def unfit(self) -> str | None:
        """Why Torpor cannot use it, or None if it can."""
        if missing := [flag for flag in _NEEDED_FLAGS if flag not in self.flags]:
            return f"it is too old to have --{missing[0]}"
        bad = (why for first, end, why in _BAD if first <= self.version < end)
        return next((f"release {self.version} is a bad one: {why}" for why in bad), None)


def executable(artifact: Path) -> Path:
    """The program in a build. Checkpoints of format 1 name a build that is that file alone."""
    return artifact / PROGRAM if artifact.is_dir() else artifact


def examine(program: Path) -> Build:
    """Ask a runsc what it is. Blocks."""

    def output_of(*arguments: str) -> str:
        try:
            done = subprocess.run(
                [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"it does not run ({error})", code="runsc_unfit") from error
        return (done.stdout + done.stderr).decode(errors="replace")

    def flags_in(*asking: str) -> frozenset[str]:
        return frozenset(re.findall(r"^\s+--?([\w-]+)", output_of(*asking), re.MULTILINE))

    version = re.search(r"^runsc version \S*?(20\d{6}\.\d+)", output_of("--version"), re.MULTILINE)
    return Build(version[1] if version else "", flags_in("flags"), flags_in("help", "restore"))


@functools.cache
def build_of(artifact: Path) -> Build:
    """`examine` for an artifact, whose path names its contents. Blocks, the first time."""
    return examine(executable(artifact))


def flaws(version: str) -> str | None:
    """A phrase that names a release and its known flaws, or None if it has none."""
    if not version:
        return f"a gVisor of unknown version; before {FIRST_SOUND}, {_FLAWS[0][1]}"
    known = [flaw for fixed_in, flaw in _FLAWS if version < fixed_in]
    return f"gVisor {version}, in which {', and '.join(known)}" if known else None

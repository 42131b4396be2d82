"""Driving a sandbox with runsc's commands, which works on any release."""

from __future__ import annotations

import errno
import os
from collections.abc import Awaitable
from pathlib import Path

from torpor.errors import TorporError
from torpor.runtime.enclosure import Enclosure, staged
from torpor.runtime.gvisor.control import NAME
from torpor.toolchain.runsc.builds import Build, executable

KEEPS_CONNECTIONS = "allow-live-tcp-migration"
_FLAGS = (
    "--root=/proc/self/cwd/runsc",  # short whatever the home is, as a socket's path must be
    "--ignore-cgroups",
    "--network=sandbox",
    "--net-disconnect-ok",
    "--overlay2=none",
    "--file-access-mounts=shared",
)
# Given to the releases that know them.
_NEWER_FLAGS = (
    "--restore-spec-validation=ignore",  # each instance has folders of its own, and a fork other volumes
    "--allow-suid",  # within the guest alone
    # Without it, a restore ends an outside connection as if all of its data had been read.
    f"--{KEEPS_CONNECTIONS}=true",
)
_NEWER_RESTORE_FLAGS = ("--background",)  # the guest runs while its memory loads
BULK_TIMEOUT = 3600


def _known(flags: tuple[str, ...], listed: frozenset[str]) -> list[str]:
    return [flag for flag in flags if flag[2:].partition("=")[0] in listed]


def failure(step: str, why: str) -> Exception:
    """The error for a failed step.

    A full disk is recognised by its message, as runsc gives no error codes.
    """
    if "no space left on device" in why.lower():
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return TorporError(f"gVisor could not {step} the guest: {why[:700]}", code=f"{step}_failed")


class CommandDriver:
    takes_link = False  # whether the guest's link is handed to `connect`, or left for runsc to find

    def __init__(self, enclosure: Enclosure, artifact: Path, build: Build) -> None:
        self._enclosure, self._artifact = enclosure, artifact
        self._flags = *_FLAGS, *_known(_NEWER_FLAGS, build.flags)
        self._restore_flags = _known(_NEWER_RESTORE_FLAGS, build.restore_flags)

    def create_command(self) -> list[str | Path]:
        # From the stage, since it starts the programs beside it as a user who cannot enter the home.
        program = staged(self._artifact) / executable(self._artifact).relative_to(self._artifact)
        return [program, *self._flags, "create", f"--bundle={self._enclosure.folder}", NAME]

    async def connect(self) -> None:
        """Set up the guest's network after `create_command` has run.

        With commands, runsc does that itself.
        """

    async def boot(self) -> None:
        await self.run("boot", "start")

    async def restore(self, folder: Path, checked: Awaitable[object] | None) -> None:
        if checked is not None:
            await checked
        options = "--detach", f"--bundle={self._enclosure.folder}", f"--image-path={folder}"
        await self.run("restore", "restore", *options, *self._restore_flags)

    async def save(self, folder: Path) -> None:
        await self.run(
            "save", "checkpoint", f"--image-path={folder}", "--compression=none", "--leave-running"
        )

    async def run(self, step: str, *arguments: str) -> None:
        argv: list[str | Path] = [executable(self._artifact), *self._flags, *arguments, NAME]
        code, output = await self._enclosure.run(argv, timeout=BULK_TIMEOUT)
        if code:
            raise failure(step, output or self._enclosure.last_words() or f"exit code {code}")

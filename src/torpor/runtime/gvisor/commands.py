"""Driving a sandbox with runsc's commands, which works on any release."""

from __future__ import annotations

import errno
import functools
import os
import re
import subprocess
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

from torpor.errors import TorporError
from torpor.runtime.enclosure import Enclosure
from torpor.runtime.gvisor.control import NAME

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
    "--allow-live-tcp-migration=false",  # the far end of a guest's connection goes with its enclosure
)
_NEWER_RESTORE_FLAGS = ("--background",)  # the guest runs while its memory loads
BULK_TIMEOUT = 3600


@dataclass(frozen=True)
class Release:
    """A runsc's version, and the flags to give it."""

    version: str
    flags: tuple[str, ...]
    restore_flags: tuple[str, ...]


@functools.cache
def release_of(program: Path) -> Release:
    """What this runsc offers. Blocks, the first time."""

    def output_of(*arguments: str) -> str:
        done = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        return (done.stdout + done.stderr).decode(errors="replace")

    def known(flags: tuple[str, ...], *asking: str) -> tuple[str, ...]:
        listed = re.findall(r"^\s+--?([\w-]+)", output_of(*asking), re.MULTILINE)
        return tuple(flag for flag in flags if flag[2:].partition("=")[0] in listed)

    version = re.search(r"version \S*?(\d{8}\.\d+)$", output_of("--version"), re.MULTILINE)
    return Release(
        version[1] if version else "",
        (*_FLAGS, *known(_NEWER_FLAGS, "flags")),
        known(_NEWER_RESTORE_FLAGS, "help", "restore"),
    )


def failure(step: str, why: str) -> Exception:
    """The error for a failed step.

    A full disk is recognised by its message, as runsc gives no error codes.
    """
    if "no space left on device" in why.lower():
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return TorporError(f"gVisor could not {step} the guest: {why[:700]}", code=f"{step}_failed")


class CommandDriver:
    takes_link = False  # whether the guest's link is handed to `connect`, or left for runsc to find

    def __init__(self, enclosure: Enclosure, program: Path, release: Release) -> None:
        self._enclosure, self._program, self._release = enclosure, program, release

    def create_command(self) -> list[str | Path]:
        return [self._program, *self._release.flags, "create", f"--bundle={self._enclosure.folder}", NAME]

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
        await self.run("restore", "restore", *options, *self._release.restore_flags)

    async def save(self, folder: Path) -> None:
        await self.run(
            "save", "checkpoint", f"--image-path={folder}", "--compression=none", "--leave-running"
        )

    async def run(self, step: str, *arguments: str) -> None:
        argv: list[str | Path] = [self._program, *self._release.flags, *arguments, NAME]
        code, output = await self._enclosure.run(argv, timeout=BULK_TIMEOUT)
        if code:
            raise failure(step, output or self._enclosure.last_words() or f"exit code {code}")

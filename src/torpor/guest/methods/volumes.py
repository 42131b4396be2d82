"""Mounts the volumes that the daemon names, from /.torpor/volumes, at the paths that were asked for."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Any

from .. import users
from ..agent import agent
from ..streams import CallError, Stream
from ..system import BIND, READ_ONLY, REMOUNT, mount, unmount

_mounted: dict[str, dict[str, Any]] = {}
_failures: dict[str, str] = {}


@agent.on_config
def mount_volumes(former: dict[str, Any]) -> None:
    if agent.config.get("halt"):
        return
    wanted = agent.config.get("volumes", {})
    _failures.clear()
    for path, volume in list(_mounted.items()):
        if wanted.get(path, {}).get("name") != volume["name"]:
            del _mounted[path]
            with contextlib.suppress(OSError):
                while os.path.ismount(path):
                    unmount(path)
    for path, volume in wanted.items():
        try:
            if _mounted.get(path) != volume:
                _mount(path, f"/.torpor/volumes/{volume['name']}", volume["writable"])
                _mounted[path] = volume
        except OSError as error:
            _failures[path] = "it is not a folder" if error.errno == errno.EEXIST else str(error.strerror)


@agent.method("volumes.check")
async def check(stream: Stream) -> None:
    for path, why in _failures.items():
        message = f"a volume cannot be mounted at {path!r}: {why}; choose another path"
        raise CallError("invalid_volume", message)


def _mount(path: str, source: str, writable: bool) -> None:
    flags = BIND | REMOUNT | (0 if writable else READ_ONLY)
    if path in _mounted:
        with contextlib.suppress(OSError):  # with a file open for writing, a new mount must cover it
            return mount(source, path, flags=flags)
    _make_folders(path)
    mount(source, path, flags=BIND)
    if not writable:
        return mount(source, path, flags=flags)
    with contextlib.suppress(OSError, CallError), os.scandir(source) as entries:
        if os.stat(source).st_uid == 0 and next(entries, None) is None:
            user = users.resolve(None)
            os.chown(source, user.uid, user.gid)


def _make_folders(path: str) -> None:
    """Make missing folders, each owned like its parent, so that a home stays its user's."""
    if not os.path.isdir(path):
        _make_folders(parent := os.path.dirname(path))
        os.mkdir(path)
        os.chown(path, os.stat(parent).st_uid, os.stat(parent).st_gid)

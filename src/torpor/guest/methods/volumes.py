"""Mounts the volumes and the host's folders, from /.torpor/volumes, at the paths that were asked for."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Any

from .. import users
from ..agent import agent
from ..streams import CallError, Stream
from ..system import BIND, READ_ONLY, REMOUNT, mount, unmount

_FILE = ".torpor-file"  # as in `torpor.runtime.shares`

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
                source = f"/.torpor/volumes/{volume['name']}"
                (_mount_share if volume.get("share") else _mount_volume)(path, source, volume["writable"])
                _mounted[path] = volume
        except OSError as error:
            _failures[path] = "it is not a folder" if error.errno == errno.EEXIST else str(error.strerror)


@agent.method("volumes.check")
async def check(stream: Stream) -> None:
    for path, why in _failures.items():
        message = f"nothing can be mounted at {path!r}: {why}; choose another path"
        if agent.config["volumes"][path].get("share"):
            raise CallError("invalid_mount", message)
        raise CallError("invalid_volume", message)


def _mount_volume(path: str, source: str, writable: bool) -> None:
    _make_folders(path)
    _mount(path, source, writable)
    with contextlib.suppress(OSError), os.scandir(source) as entries:
        if writable and os.stat(source).st_uid == 0 and next(entries, None) is None:
            _give_to_user(source)


def _mount_share(path: str, source: str, writable: bool) -> None:
    if path not in _mounted:
        _give_to_user(source)  # the host then shows all of it as that user's
    if not os.path.exists(file := f"{source}/{_FILE}"):
        _make_folders(path)
        return _mount(path, source, writable)
    _make_folders(os.path.dirname(path))
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, "it is a folder")
    if not os.path.exists(path):
        open(path, "w").close()
    _mount(path, file, writable)


def _give_to_user(source: str) -> None:
    with contextlib.suppress(CallError):
        user = users.resolve(None)
        os.chown(source, user.uid, user.gid)


def _mount(path: str, source: str, writable: bool) -> None:
    flags = BIND | REMOUNT | (0 if writable else READ_ONLY)
    if path in _mounted:
        with contextlib.suppress(OSError):  # with a file open for writing, a new mount must cover it
            return mount(source, path, flags=flags)
    mount(source, path, flags=BIND)
    if not writable:
        mount(source, path, flags=flags)


def _make_folders(path: str) -> None:
    """Make missing folders, each owned like its parent, so that a home stays its user's."""
    if not os.path.isdir(path):
        _make_folders(parent := os.path.dirname(path))
        os.mkdir(path)
        os.chown(path, os.stat(parent).st_uid, os.stat(parent).st_gid)

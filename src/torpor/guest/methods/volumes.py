"""Mounts the volumes and the host's folders, from /.torpor/volumes, at the paths that were asked for."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from .. import users
from ..agent import agent
from ..spawner_client import program_pids
from ..streams import CallError, Stream
from ..system import BIND, READ_ONLY, REMOUNT, mount, unmount
from .cpu import command_of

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


@agent.method("volumes.holders")
async def holders(stream: Stream) -> dict[str, Any]:
    """Give a pid and a command for each deleted file, which comes as a volume's name and a path in it.

    The kernel marks a file as deleted only once it has noticed. Until then, its name has to do.
    """
    held = {path: pid for pid in sorted(program_pids(), reverse=True) for path in _open_paths(pid)}
    places = {volume["name"]: os.path.realpath(path) for path, volume in _mounted.items()}
    found = []
    for name, inner in stream.params["files"]:
        paths = [f"{top}/{inner}" for top in (places.get(name), f"/.torpor/volumes/{name}")]
        pid = next(
            (held[path + mark] for mark in (" (deleted)", "") for path in paths if path + mark in held), 0
        )
        found.append([pid, command_of(pid) if pid else ""])
    return {"holders": found}


def _open_paths(pid: int) -> Iterator[str]:
    """What a process has open or mapped, and its working folder."""
    with contextlib.suppress(OSError):
        for link in ("cwd", *(f"fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/{link}")
        with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            yield from ("/" + line.rstrip("\n").partition(" /")[2] for line in maps)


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

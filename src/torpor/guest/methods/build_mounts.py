"""The mounts of a build's step. Their files lie outside the writable layer, so no image gets them."""

from __future__ import annotations

import base64
import contextlib
import os
from typing import Any

from .. import steps
from ..agent import LAYER, agent
from ..quiesce import kill_all
from ..streams import CallError, Stream
from ..system import BIND, READ_ONLY, REMOUNT, mount, unmount
from ..trees import layer

_HOLDERS = f"{os.path.dirname(LAYER)}/mounts"  # a folder for each mount, with its file or folder `content`

_mounted: list[tuple[str, list[str]]] = []  # each target, and the paths that were made for it


def _holder(number: int) -> str:
    os.makedirs(path := f"{_HOLDERS}/{number:d}", exist_ok=True)
    return path


@agent.method("build.fill")
async def fill(stream: Stream) -> None:
    """Unpack the tar that the caller sends, as the content of mount `number`."""
    stream.widen()
    holder = os.fsencode(_holder(stream.params["number"]))
    with contextlib.closing(layer.Importer(holder, set())) as importer:
        await steps.receive(stream, importer.feed)
        importer.check_complete()
        await steps.run(importer.finish_folders(holder))


@agent.method("build.add_secret")
async def add_secret(stream: Stream) -> None:
    """Put a secret in memory, as the content of mount `number`."""
    mount("secret", holder := _holder(stream.params["number"]), "tmpfs")
    text = bytearray()
    await steps.receive(stream, text.extend)
    with open(f"{holder}/content", "wb") as file:
        file.write(base64.b64decode(text))


@agent.method("build.mount")
async def mount_all(stream: Stream) -> None:
    """Mount outer ones first, and make them read-only last, since a mount may lie in another."""
    wanted = [(os.path.realpath(each["target"]), each) for each in stream.params["mounts"]]
    wanted.sort(key=lambda pair: pair[0].count("/"))
    for target, each in wanted:
        try:
            _mount(target, each)
        except OSError as error:
            message = f"nothing can be mounted at {each['target']!r}: {error.strerror}"
            raise CallError("bad_path", message) from error
    for target, each in wanted:
        if each["read_only"]:
            mount("none", target, flags=BIND | REMOUNT | READ_ONLY)


def _mount(target: str, wanted: dict[str, Any]) -> None:
    if target == "/" or f"{target}/".startswith("/.torpor/"):
        raise OSError(0, "it is Torpor's own")
    content = f"{_holder(wanted['number'])}/content"
    if is_new := not os.path.lexists(content):
        os.mkdir(content)
    if wanted["kind"] == "tmpfs":
        size = f",size={wanted['size']}" if wanted["size"] else ""
        mount("tmpfs", content, "tmpfs", options=f"mode=1777{size}")
    elif is_new or wanted["kind"] == "secret":
        os.chown(content, wanted["uid"], wanted["gid"])
        os.chmod(content, wanted["mode"])
    made, missing = [], target
    while not os.path.lexists(missing):
        made.append(missing)
        missing = os.path.dirname(missing)
    os.makedirs(target if os.path.isdir(content) else os.path.dirname(target), exist_ok=True)
    if not os.path.lexists(target):
        open(target, "w").close()
    mount(content, target, flags=BIND)
    _mounted.append((target, made))


@agent.method("build.unmount")
async def unmount_all(stream: Stream) -> None:
    """End the step's processes, and remove the mounts and the empty paths that were made for them."""
    await kill_all()
    for target, _ in _mounted:
        with contextlib.suppress(OSError):
            mount("none", target, flags=BIND | REMOUNT)
    while _mounted:
        target, made = _mounted.pop()
        with contextlib.suppress(OSError):  # the command may have unmounted or moved it
            unmount(target)
            for path in made:
                os.rmdir(path) if os.path.isdir(path) else os.unlink(path)


@agent.method("build.keep")
async def keep(stream: Stream) -> None:
    """Send the content of mount `number` as a tar."""
    with contextlib.closing(layer.export(os.fsencode(_holder(stream.params["number"])), [])) as pieces:
        await steps.send(stream, pieces)

"""The writable layer: all that a sandbox has changed in its image."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from typing import Any

from .. import steps, system, users
from ..agent import LAYER, agent
from ..paths import locate, mounts
from ..quiesce import kill_all, quiesced
from ..streams import CallError, Stream
from ..trees import host_disk, layer, tar
from ..trees.differences import Difference, differences
from ..trees.walk import closing, finish, names, open_folder, remove
from . import etc, git, login

_UPPER = os.fsencode(LAYER)


@agent.method("layer.export")
async def export(stream: Stream) -> dict[str, Any]:
    """Send the layer as tar. Other processes stand still meanwhile.

    With `halt`, which ends a build's step, they are killed first, and Torpor's own files are left out.
    """
    omitted: set[tar.Parts] = set()
    if stream.params.get("halt"):
        await kill_all()
        omitted = {tar.split(os.fsencode(path[1:])) for path in (*etc.PATHS, *login.LINKS)}
    async with quiesced():
        with contextlib.closing(layer.export(_UPPER, system.lowers, omitted)) as pieces:
            return {"size": await steps.send(stream, pieces), "version": layer.VERSION}


@agent.method("layer.mount")
async def mount(stream: Stream) -> None:
    """Put the saved layer that the image's file holds under an empty writable one. Nothing has run yet."""
    if not os.listdir(system.SAVED_LAYER):
        raise CallError("no_layer", "the image shows no saved layer", "UnavailableError")
    with closing(open_folder(_UPPER)) as upper:
        for name in names(upper):  # what the boot made, of which the layer has its own versions
            finish(remove(name, upper))
    system.add_saved_layer()
    etc.put_off = True
    etc.remove([path for path in etc.PATHS if not os.path.lexists(system.SAVED_LAYER + path)])


@agent.method("layer.import")
async def import_(stream: Stream) -> dict[str, Any]:
    """Apply the tar that the caller sends and then ends. After a failure the guest is good for nothing.

    With `on_top`, it is not the first of the sandbox's layers.
    """
    stream.widen()
    if not stream.params.get("on_top"):
        etc.remove()  # a layer without them may need all of the disk
    try:
        with contextlib.closing(layer.Importer(b"/", mounts())) as importer:
            await steps.receive(stream, importer.feed)
            importer.check_complete()
            await steps.run(importer.finish_folders(b"/"))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        host_disk.require_space()
        raise CallError("disk_full", "the files do not fit; raise disk_mb", "LimitError") from error
    etc.put_off = False
    etc.update()
    await login.install()
    git.install()
    return {"files": importer.files}


@agent.method("layer.list")
async def list_(stream: Stream) -> None:
    """Send a line of JSON, [path, now, in the image], for each difference at or below `under`."""
    under = tar.split(locate(stream.params.get("under", "/"), users.resolve(None)).lstrip(b"/"))

    def lines(found: Iterator[Difference | None]) -> Iterator[bytes]:
        for each in found:
            path = each and b"/".join((b"", *each[0])).decode(errors="surrogateescape")
            yield json.dumps([path, *each[1:]]).encode() + b"\n" if each else b""

    *saved, image = system.lowers
    with contextlib.closing(differences([_UPPER, *saved], image, under)) as found:
        await steps.send(stream, lines(found))

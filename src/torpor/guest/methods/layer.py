"""The writable layer: all that a sandbox has changed in its image."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from typing import Any

from .. import steps, users
from ..agent import LAYER, agent
from ..paths import locate, mounts
from ..quiesce import kill_all, quiesced
from ..streams import CallError, Stream
from ..trees import host_disk, layer, tar
from . import etc, login

_UPPER, _IMAGE = os.fsencode(LAYER), b"/.torpor/image"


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
        with contextlib.closing(layer.export(_UPPER, _IMAGE, omitted)) as pieces:
            return {"size": await steps.send(stream, pieces), "version": layer.VERSION}


@agent.method("layer.import")
async def import_(stream: Stream) -> dict[str, Any]:
    """Apply the tar that the caller sends and then ends. After a failure the guest is good for nothing."""
    stream.widen()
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
    etc.update()
    await login.install()
    return {"files": importer.files}


@agent.method("layer.list")
async def list_(stream: Stream) -> None:
    """Send a line of JSON, [path, now, in the image], for each of `layer.differences` at or below `under`."""
    under = tar.split(locate(stream.params.get("under", "/"), users.resolve(None)).lstrip(b"/"))

    def lines(found: Iterator[layer.Difference | None]) -> Iterator[bytes]:
        for each in found:
            path = each and b"/".join((b"", *each[0])).decode(errors="surrogateescape")
            yield json.dumps([path, *each[1:]]).encode() + b"\n" if each else b""

    with contextlib.closing(layer.differences(_UPPER, _IMAGE, under)) as found:
        await steps.send(stream, lines(found))

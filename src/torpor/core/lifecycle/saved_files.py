"""A checkpoint without memory: storing a guest's tar of its files, and giving them to the next guest."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from torpor import faults
from torpor.checkpoints.chunks.reading import ChunkedFile
from torpor.checkpoints.local import LocalCheckpoints, reporting_damage
from torpor.checkpoints.manifest import CHANGES, LAYER
from torpor.checkpoints.sealing import CHUNKED_BYTES, Sealer
from torpor.checkpoints.segments import chain
from torpor.errors import DamagedError
from torpor.guest.streams import BULK_WINDOW, CallError
from torpor.guest.trees import layer, tar
from torpor.guest.trees.pack import gather
from torpor.images import erofs
from torpor.images.saved import changes, folding
from torpor.images.saved.changes import Change
from torpor.images.saved.layout import Layout
from torpor.records.checkpoints import CheckpointRecord


def store(local: LocalCheckpoints, sealer: Sealer, image: Path | None, disk_mb: int) -> None:
    """Fold the tar in a draft into the layer that is linked there, or into a first one. Blocks.

    Without an `image`, the runtime mounts no layers. What is left flat here, the sealer stores as it is.
    """
    path, link = sealer.folder / CHANGES, sealer.folder / LAYER
    mounted = local.mapped.find(link)
    if not mounted and (link.exists() or path.stat().st_size < CHUNKED_BYTES):
        return
    with path.open("rb", buffering=0) as file:
        try:
            if (found := changes.read(file)) is None:
                return
            rest: Iterable[bytes] = itertools.chain([layer.header()], changes.as_tar(file, found), [tar.END])
            if image and (mounted or folding.is_worthwhile(found, image.stat().st_size)):
                former = local.mapped.opened(mounted) if mounted else None
                if (left := _fold(sealer, image, former, file, found, disk_mb)) is None:
                    return
                rest = left
                faults.point("layer-written")
            with sealer.writing(CHANGES) as writer:
                for chunk in rest:
                    writer.add(chunk)
        except CallError as error:
            raise DamagedError(
                f"its agent sent files that make no sense: {error}", code="save_failed"
            ) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return sealer.forget(LAYER, CHANGES)  # the tar has its room already
    path.unlink()
    link.unlink(missing_ok=True)


def _fold(
    sealer: Sealer, image: Path, former: ChunkedFile | None, file: BinaryIO, found: list[Change], disk_mb: int
) -> Iterator[bytes] | None:
    """Write the new layer, and return the tar of what it did not take. None if it would be too large."""

    def keep(length: int) -> None:
        assert former is not None
        writer.add_same(former, length)

    layout = Layout(image)
    with erofs.opened(image) as below:
        folded = folding.Folding(layout.read(former.pread if former else None), below, file, found, disk_mb)
    if not folded.fits:
        return None
    with sealer.writing(LAYER, *([former.path] if former else [])) as writer:
        layout.write(folded.root, folded.new, file, writer, keep)
    return folded.rest()


def layer_as_tar(local: LocalCheckpoints, checkpoint: CheckpointRecord, image: Path) -> Iterator[bytes]:
    """A checkpoint's layer, for a guest or a build that does not mount it. Each step blocks."""
    file = local.manifest(checkpoint.id, checkpoint.digest).files[LAYER]
    with reporting_damage(local, checkpoint.id):
        stored = ChunkedFile(local.folder(checkpoint.id) / LAYER, file.digest)
        yield from filter(None, gather(Layout(image).as_tar(stored.pread), BULK_WINDOW))


def changes_as_tar(local: LocalCheckpoints, checkpoint: CheckpointRecord) -> Iterator[bytes]:
    """The files of a checkpoint that are in no layer, in large pieces. Each step blocks."""
    folder = local.folder(checkpoint.id)
    if chain.is_chain(folder):
        yield from filter(None, gather(chain.as_layer(folder), BULK_WINDOW))
    elif (file := local.manifest(checkpoint.id, checkpoint.digest).files.get(CHANGES)) and file.chunked:
        with reporting_damage(local, checkpoint.id):
            yield from ChunkedFile(folder / CHANGES, file.digest).blocks(BULK_WINDOW)
    else:
        with (folder / CHANGES).open("rb") as flat:
            yield from iter(lambda: flat.read(BULK_WINDOW), b"")

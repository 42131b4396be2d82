"""Makes, checks and mends the flat copy of a chunked file.

A copy may lie over an `image`: wherever the file has a run of zeros, the copy then has the image's bytes.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from blake3 import blake3

from torpor import faults, sparse
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.chunks.parallel import each
from torpor.checkpoints.chunks.reading import ChunkedFile, read_at
from torpor.checkpoints.chunks.recipes import ZEROS, Placed

_RUN_BYTES = 1 << 20
_RUN_PIECES = 256
_THREADS = min(4, os.cpu_count() or 1)


def _runs(pieces: Iterable[Placed]) -> Iterator[list[Placed]]:
    """Neighbouring chunks in groups, each for one read or write."""
    run: list[Placed] = []
    end = 0
    for piece in pieces:
        if piece[1] == ZEROS:
            continue
        if run and (piece[0] != end or end - run[0][0] >= _RUN_BYTES or len(run) >= _RUN_PIECES):
            yield run
            run = []
        run.append(piece)
        end = piece[0] + piece[2]
    if run:
        yield run


def differing(descriptor: int, file: ChunkedFile, image: Path | None = None) -> list[Placed]:
    """The pieces that a copy of the right size does not match. It reads every byte that is in no hole."""

    def of_run(run: list[Placed]) -> list[Placed]:
        first = run[0][0]
        data = memoryview(os.pread(descriptor, run[-1][0] + run[-1][2] - first, first))
        return [p for p in run if blake3(data[p[0] - first : p[0] - first + p[2]]).digest() != p[1]]

    def is_blank(start: int, end: int) -> bool:
        over = [(start, min(end, under))] if start < under else []
        for begin, stop in (*over, *sparse.extents(descriptor, max(start, under), end)):
            for offset in range(begin, stop, _RUN_BYTES):
                count = min(_RUN_BYTES, stop - offset)
                expected = read_at(image, offset, count) if image and offset < under else bytes(count)
                if os.pread(descriptor, count, offset) != expected:
                    return False
        return True

    under, pieces = image.stat().st_size if image else 0, list(recipes.placed(file.pieces))
    found = [piece for piece in pieces if piece[1] == ZEROS and not is_blank(piece[0], piece[0] + piece[2])]
    return found + [piece for wrong in each(of_run, _runs(pieces), _THREADS) for piece in wrong]


def write(descriptor: int, file: ChunkedFile, pieces: list[Placed], image: Path | None = None) -> None:
    """Write these pieces of a file into its copy."""

    def write_run(run: list[Placed]) -> None:
        sparse.write_at(descriptor, b"".join(file.read(*piece)[0] for piece in run), run[0][0])

    under = image.stat().st_size if image else 0
    for start, name, length in pieces:
        if name == ZEROS:
            sparse.clear(descriptor, max(start, under), start + length)
            if image is not None and start < under:
                with image.open("rb", buffering=0) as source:
                    sparse.copy_range(source.fileno(), descriptor, start, min(under, start + length))
    for _ in each(write_run, _runs(pieces), _THREADS):
        faults.point("copy-begun")


def mend(path: Path, file: ChunkedFile, image: Path | None = None, holds: ChunkedFile | None = None) -> None:
    """Make the file at `path` a copy. If it is known to be one of `holds`, only the difference is touched."""
    with path.open("r+b", buffering=0) as copy:
        descriptor, was_empty = copy.fileno(), not os.fstat(copy.fileno()).st_size
        copy.truncate(file.size)
        if holds is not None:
            same = set(recipes.placed(holds.pieces))
            wrong = [piece for piece in recipes.placed(file.pieces) if piece not in same]
        else:
            wrong = list(recipes.placed(file.pieces)) if was_empty else differing(descriptor, file, image)
        write(descriptor, file, wrong, image)

"""Reads and writes the part of qcow2 that Torpor's machines use: version 3, with plain clusters of 64 KiB.

`qemu-img` cannot leave out the clusters that equal another image's, and would have to parse, outside the
jail, a file that QEMU wrote. The format is in QEMU's docs/interop/qcow2.rst. Everything here blocks.
"""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from torpor import sparse

CLUSTER = 1 << 16

# magic, version, cluster bits, size, encryption, L1 entries and offset, refcount table's offset and clusters,
# incompatible features, refcount bits, the header's length
_HEADER = struct.Struct(">4sI12xIQIIQQI12xQ16xII")
_MAGIC = b"QFI\xfb"
_ENTRIES = CLUSTER // 8
_OFFSET, _ZERO, _COMPRESSED, _OWN = 0x00FF_FFFF_FFFF_FE00, 1, 1 << 62, 1 << 63
_MAX_BYTES = 1 << 46

Source = tuple[int, int] | None
"""A descriptor and the offset of a cluster's bytes, or None for a cluster that is marked as zeros."""


class Image:
    """An open image: its `size`, and the `clusters` that it has itself, by number. Raises `ValueError`."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self.clusters = file.fileno(), dict[int, Source]()
        header = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
        magic, version, bits, self.size, encrypted, count, first, _, _, features, _, _ = header
        if (magic, version, 1 << bits, encrypted, features) != (
            _MAGIC,
            3,
            CLUSTER,
            0,
            0,
        ) or self.size > _MAX_BYTES:
            raise ValueError("its disk is not the qcow2 image that it was given")
        room = os.fstat(file.fileno()).st_size // CLUSTER + 1  # or a small file could describe a vast one
        for index, table in enumerate(self._table(first, min(count, _tables(self.size)))):
            room -= bool(table & _OFFSET)
            entries = self._table(table & _OFFSET, _ENTRIES) if table & _OFFSET else ()
            for number, entry in enumerate(entries, index * _ENTRIES):
                if entry & _ZERO:
                    self.clusters[number] = None
                elif entry & _OFFSET:
                    self.clusters[number], room = (self._descriptor, entry & _OFFSET), room - 1
                if entry & _COMPRESSED or room < 0:
                    raise ValueError("its disk's tables make no sense")

    def _table(self, offset: int, count: int) -> tuple[int, ...]:
        return struct.unpack(
            f">{count}Q", os.pread(self._descriptor, 8 * count, offset).ljust(8 * count, b"\0")
        )


def read(source: Source) -> bytes:
    return (os.pread(source[0], CLUSTER, source[1]) if source else b"").ljust(CLUSTER, b"\0")


def _tables(size: int) -> int:
    return -(-size // (CLUSTER * _ENTRIES))


def write(path: Path, size: int, clusters: Mapping[int, Source]) -> None:
    """Write an image of these clusters. It names no backing file, since QEMU is told of that."""
    tables: dict[int, list[int]] = defaultdict(lambda: [0] * _ENTRIES)
    first_level, sources = [0] * _tables(size), [source for _, source in sorted(clusters.items()) if source]
    # The header, the refcount table and the first level; then the second levels, the data and the refcounts.
    second = 2 + -(-len(first_level) // _ENTRIES)
    data = position = second + len({number // _ENTRIES for number in clusters})
    for number, source in sorted(clusters.items()):
        tables[number // _ENTRIES][number % _ENTRIES] = position * CLUSTER | _OWN if source else _ZERO
        position += source is not None
    counts = -(-position // (CLUSTER // 2 - 1))
    with path.open("xb", buffering=0) as file:

        def put(cluster: int, entries: list[int]) -> None:
            sparse.write_at(file.fileno(), struct.pack(f">{len(entries)}Q", *entries), cluster * CLUSTER)

        file.truncate((position + counts) * CLUSTER)
        file.write(
            _HEADER.pack(
                _MAGIC, 3, 16, size, 0, len(first_level), 2 * CLUSTER, CLUSTER, 1, 0, 4, _HEADER.size
            )
        )
        put(1, [(position + index) * CLUSTER for index in range(counts)])
        for cluster, (index, entries) in enumerate(tables.items(), second):
            put(cluster, entries)
            first_level[index] = cluster * CLUSTER | _OWN
        put(2, first_level)
        for cluster, (descriptor, offset) in enumerate(sources, data):
            end = min(offset + CLUSTER, os.fstat(descriptor).st_size)
            sparse.copy_range(descriptor, file.fileno(), offset, end, cluster * CLUSTER)
        sparse.write_at(file.fileno(), b"\0\1" * (position + counts), position * CLUSTER)

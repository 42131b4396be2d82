"""A recipe: the name and length of each piece of a file, in order. A piece is a chunk or a run of zeros."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from torpor.checkpoints.chunks import packs

PIECE = struct.Struct("<32sI")
ZEROS = bytes(32)
"""In place of a chunk's name: a run of zeros."""
RECIPE, PACK = SUFFIXES = ".recipe", ".pack"

Piece = tuple[bytes, int]
Placed = tuple[int, bytes, int]
"""A piece with its offset in front."""


def placed(pieces: Iterable[Piece]) -> Iterator[Placed]:
    offset = 0
    for name, length in pieces:
        yield offset, name, length
        offset += length


def used(pieces: Iterable[Piece]) -> int:
    """The bytes that are in no run of zeros."""
    return sum(length for name, length in pieces if name != ZEROS)


def path_of(file: Path) -> Path:
    return file.with_name(file.name + RECIPE)


def pack_path(file: Path, pack: str) -> Path:
    return file.with_name(f"{file.name}.{pack}{PACK}")


def packs_of(file: Path) -> list[Path]:
    """The packs of a chunked file, oldest first."""
    own = re.compile(rf"{re.escape(file.name)}\.{packs.NAME_PATTERN}\{PACK}")
    try:
        return [file.with_name(name) for name in sorted(os.listdir(file.parent)) if own.fullmatch(name)]
    except FileNotFoundError:
        return []


def stored(file: Path) -> list[Path]:
    """All that holds a chunked file on the disk."""
    return [path_of(file), *packs_of(file)]

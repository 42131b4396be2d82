"""A machine's memory and disk as a large base, which many checkpoints share, and what has changed since.

A save compares the machine with the newest base: the one that it was restored on, or that an earlier save
wrote. If much has changed, it writes a new one. Everything here blocks.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from torpor import sparse
from torpor.runtime.microvm import qcow2
from torpor.runtime.microvm.machine import DISK, DISK_BASE, MEMORY, MEMORY_CHANGES, Machine
from torpor.units import MIB

PAGE = 4096

_NEWEST = "bases"  # in an instance's folder: links to the bases that its saves have written
_MAX_CHANGES, _MAX_SHARE = 16 * MIB, 16  # past both that size and that part of the base, a new one is due
_BLOCK = 64 * PAGE
_WINDOW = 1 << 30  # of memory, for each read of the page map
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20  # in the last byte of a page's entry
_CHANGED = bytes(bool(bits & _SWAPPED or bits & (_PRESENT | _OF_A_FILE) == _PRESENT) for bits in range(256))
# A short gap costs less to read along than to leave out.
_RUN = re.compile(rb"\x01+(?:\x00{1,4}\x01+)*")  # Python 3.11.2 gets the end of a possessive one wrong
_NUMBER = struct.Struct("<I")  # the changes are a count, as many pages' numbers, padding, and those pages


def _newest(instance: Path, running_on: Path) -> Path:
    return path if (path := instance / _NEWEST / running_on.name).exists() else running_on


def _limit(base: Path) -> int:
    return max(_MAX_CHANGES, base.stat().st_blocks * 512 // _MAX_SHARE if base.exists() else 0)


def _make_newest(instance: Path, base: Path) -> None:
    (folder := instance / _NEWEST).mkdir(exist_ok=True)
    (folder / base.name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # on another file system, the next save writes a base again
        os.link(base, folder / base.name)


def save_disk(instance: Path, folder: Path) -> None:
    running_on = instance / DISK_BASE
    with contextlib.ExitStack() as stack:

        def clusters(path: Path) -> dict[int, qcow2.Source]:
            return qcow2.Image(stack.enter_context(path.open("rb"))).clusters if path.exists() else {}

        own, newest = (
            qcow2.Image(stack.enter_context((instance / DISK).open("rb"))),
            _newest(instance, running_on),
        )
        below = clusters(running_on)
        base, changes = below if newest == running_on else clusters(newest), dict[int, qcow2.Source]()
        room = _limit(newest) // qcow2.CLUSTER
        for number in sorted(own.clusters.keys() | (base.keys() - below.keys())):
            if qcow2.read(source := own.clusters.get(number)) != qcow2.read(base.get(number)):
                changes[number], room = source, room - 1
            if room < 0:
                whole = {number: source for number, source in (below | own.clusters).items() if source}
                qcow2.write(folder / DISK_BASE, own.size, whole)
                qcow2.write(folder / DISK, own.size, {})
                return _make_newest(instance, folder / DISK_BASE)
        qcow2.write(folder / DISK, own.size, changes)
    if newest.exists():
        sparse.link_or_copy(newest, folder / DISK_BASE)


def save_memory(machine: Machine, qemu: int, instance: Path, folder: Path) -> None:
    """QEMU maps its base privately, so its page map tells which pages it has written to."""
    running_on, address = instance / "run" / MEMORY, _mapping(qemu, machine.memory_bytes)
    written, newest = list(_written(qemu, address, machine.memory_bytes)), _newest(instance, running_on)
    with open(f"/proc/{qemu}/mem", "rb", buffering=0) as live:

        def blocks() -> Iterator[tuple[int, bytes]]:
            for start, end in written:
                for offset in range(start, end, _BLOCK):
                    count = min(_BLOCK, end - offset)
                    if len(data := os.pread(live.fileno(), count, address + offset)) != count:
                        raise EOFError
                    yield offset, data

        if (pages := _differing(blocks(), newest)) is not None:
            sparse.link_or_copy(newest, folder / MEMORY)
            table = b"".join(map(_NUMBER.pack, (len(pages), *pages)))
            with (folder / MEMORY_CHANGES).open("xb") as changes:
                changes.writelines((table, bytes(-len(table) % PAGE), *pages.values()))
            return
        with running_on.open("rb", buffering=0) as old, (folder / MEMORY).open("xb", buffering=0) as new:
            new.truncate(machine.memory_bytes)
            for start, end in _without(sparse.extents(old.fileno()), written):
                sparse.copy_range(old.fileno(), new.fileno(), start, end)
            for offset, data in blocks():
                sparse.write_at(new.fileno(), data, offset)
    _make_newest(instance, folder / MEMORY)


def _differing(blocks: Iterable[tuple[int, bytes]], base: Path) -> dict[int, bytes] | None:
    """The pages that are not as in the base, by number. None if they are too many."""
    pages, room = {}, _limit(base) // PAGE
    with base.open("rb", buffering=0) as file:
        for offset, data in blocks:
            if data != (former := os.pread(file.fileno(), len(data), offset)):
                for at in range(0, len(data), PAGE):
                    if not former.startswith(page := data[at : at + PAGE], at):
                        pages[(offset + at) // PAGE] = page
            if len(pages) > room:
                return None
    return pages


def load_memory(machine: Machine, qemu: int, checkpoint: Path) -> None:
    """Write a checkpoint's changed pages into a QEMU that has mapped its base, and has yet to run."""
    if not (checkpoint / MEMORY_CHANGES).exists():
        return
    address = _mapping(qemu, machine.memory_bytes)
    with (
        (checkpoint / MEMORY_CHANGES).open("rb") as changes,
        open(f"/proc/{qemu}/mem", "r+b", buffering=0) as live,
    ):
        count = int.from_bytes(changes.read(_NUMBER.size), "little")
        table = changes.read(_NUMBER.size * min(count, machine.memory_bytes // PAGE))
        changes.seek(-changes.tell() % PAGE, os.SEEK_CUR)
        for at in range(0, _NUMBER.size * count, _NUMBER.size):
            offset, page = int.from_bytes(table[at : at + _NUMBER.size], "little") * PAGE, changes.read(PAGE)
            if (
                offset >= machine.memory_bytes or len(page) != PAGE or at >= len(table)
            ):  # as in a forged export
                raise ValueError("its changed pages make no sense")
            sparse.write_at(live.fileno(), page, address + offset)


def _mapping(qemu: int, size: int) -> int:
    for line in Path(f"/proc/{qemu}/maps").read_text(errors="replace").splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if line.endswith(f"/run/{MEMORY}") and end - start == size:
            return start
    raise EOFError


def _written(qemu: int, address: int, size: int) -> Iterator[tuple[int, int]]:
    with open(f"/proc/{qemu}/pagemap", "rb", buffering=0) as pages:
        for offset in range(0, size, _WINDOW):
            count = min(_WINDOW, size - offset) // PAGE
            entries = os.pread(pages.fileno(), 8 * count, 8 * (address + offset) // PAGE)
            if len(entries) != 8 * count:
                raise EOFError
            for found in _RUN.finditer(entries[7::8].translate(_CHANGED)):
                yield offset + found.start() * PAGE, offset + found.end() * PAGE


def _without(ranges: Iterable[tuple[int, int]], taken: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The parts of `ranges` that are outside `taken`. Both must be sorted."""
    for start, end in ranges:
        index = bisect.bisect_right(taken, start, key=lambda each: each[1])
        while index < len(taken) and taken[index][0] < end:
            if start < taken[index][0]:
                yield start, taken[index][0]
            start, index = taken[index][1], index + 1
        if start < end:
            yield start, end

"""A checkpoint of a stopped machine: flat memory, two disks, and the state of its devices.

QEMU maps a checkpoint's memory privately. Its own ways to save such memory read every page, holes too, and
so take time and host RAM by the machine's size. Instead the new file is made of the pages that QEMU has
changed, which its page map tells, and the rest of the file that it maps.
"""

from __future__ import annotations

import asyncio
import bisect
import errno
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from torpor import durable
from torpor.runtime import children
from torpor.runtime.base import DETAILS
from torpor.runtime.microvm.json_pipe import CallRefused, JsonPipe
from torpor.runtime.microvm.machine import DEVICES, MEMORY, WRITABLE, Machine

SAVING = "saving"  # the FIFO that the devices' state comes through

_PAGE = 4096
_BLOCK = 1 << 20
_WINDOW = 1 << 30  # of memory, for each read of the page map
_MAX_STATE = 64 << 20
_TIMEOUT_SECONDS = 120
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20  # in the last byte of a page's entry
_CHANGED = bytes(bool(bits & _SWAPPED or bits & (_PRESENT | _OF_A_FILE) == _PRESENT) for bits in range(256))
# A short gap costs less to copy along than to leave out.
_RUN = re.compile(rb"\x01+(?:\x00{1,4}\x01+)*+")


async def save(
    machine: Machine, monitor: JsonPipe, qemu: int, instance: Path, folder: Path, run: str = "/run"
) -> None:
    """Write the checkpoint into `folder`. `run` is QEMU's own path for `instance`/run.

    Even a stopped machine's serial ports write to its memory. But while QEMU writes the devices' state it
    does nothing else. So that goes to a small pipe, which is read only once the rest has been copied.
    """
    (folder / DETAILS).write_text(machine.model_dump_json())
    with open(os.open(instance / "run" / SAVING, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        capacity = fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PAGE)
        asked = monitor.send("xen-save-devices-state", filename=f"{run}/{SAVING}", live=False)
        answered = asyncio.ensure_future(monitor.answer(asked))
        begun = asyncio.ensure_future(children.readable(pipe.fileno()))
        try:
            await asyncio.wait(
                [answered, begun], timeout=_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if answered.done() or not begun.done():
                await asyncio.wait_for(answered, 0)
                raise CallRefused("it wrote no state")
            await asyncio.to_thread(_copy, machine, qemu, instance, folder)
            state = bytearray()
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                while len(state) < _MAX_STATE and (data := pipe.read(65536)) != b"":
                    if data is None:
                        await children.readable(pipe.fileno())
                    state += data or b""
                await answered
        finally:
            answered.cancel()
            begun.cancel()
            await asyncio.gather(answered, begun, return_exceptions=True)
    if len(state) <= capacity:
        raise CallRefused("it did not stand still while its memory was copied")
    (folder / DEVICES).write_bytes(state)


def _copy(machine: Machine, qemu: int, instance: Path, folder: Path) -> None:
    for name in WRITABLE:
        copy_file(instance / name, folder / name)
    size = machine.memory_bytes
    address = _mapping(qemu, size)
    with (
        open(instance / "run" / MEMORY, "rb", buffering=0) as base,
        open(f"/proc/{qemu}/mem", "rb", buffering=0) as live,
        open(folder / MEMORY, "wb", buffering=0) as target,
    ):
        target.truncate(size)
        changed = list(_changed(qemu, address, size))
        for start, end in _without(_extents(base.fileno()), changed):
            _copy_range(base.fileno(), target.fileno(), start, end)
        buffer = memoryview(bytearray(_BLOCK))
        for start, end in changed:
            for offset in range(start, end, _BLOCK):
                piece = buffer[: min(_BLOCK, end - offset)]
                if os.preadv(live.fileno(), [piece], address + offset) != len(piece):
                    raise EOFError
                _write(target.fileno(), piece, offset)


def _mapping(qemu: int, size: int) -> int:
    for line in Path(f"/proc/{qemu}/maps").read_text(errors="replace").splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if line.endswith(f"/run/{MEMORY}") and end - start == size:
            return start
    raise EOFError


def _changed(qemu: int, address: int, size: int) -> Iterator[tuple[int, int]]:
    with open(f"/proc/{qemu}/pagemap", "rb", buffering=0) as pages:
        for offset in range(0, size, _WINDOW):
            count = min(_WINDOW, size - offset) // _PAGE
            entries = os.pread(pages.fileno(), 8 * count, 8 * (address + offset) // _PAGE)
            if len(entries) != 8 * count:
                raise EOFError
            for found in _RUN.finditer(entries[7::8].translate(_CHANGED)):
                yield offset + found.start() * _PAGE, offset + found.end() * _PAGE


def _write(target: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(target, data, offset)
        data, offset = data[count:], offset + count


def _extents(file: int) -> Iterator[tuple[int, int]]:
    """The ranges of a file that hold data."""
    end = 0
    while (start := durable.next_data(file, end)) is not None:
        yield start, (end := os.lseek(file, start, os.SEEK_HOLE))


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


def _copy_range(source: int, target: int, start: int, end: int) -> None:
    """Copy a range to the same offset. Where the file system allows, the two files share their blocks."""
    while start < end:
        try:
            count = os.copy_file_range(source, target, end - start, start, start)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
                raise
            count = os.pwrite(target, os.pread(source, min(_BLOCK, end - start), start), start)
        if not count:
            raise OSError(errno.EIO, "a file was cut short while it was copied")
        start += count


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, keeping its holes."""
    with source.open("rb", buffering=0) as old, target.open("wb", buffering=0) as new:
        new.truncate(os.fstat(old.fileno()).st_size)
        for start, end in _extents(old.fileno()):
            _copy_range(old.fileno(), new.fileno(), start, end)

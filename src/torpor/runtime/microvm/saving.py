"""A checkpoint of a stopped machine: its memory, its two disks, and the state of its devices.

QEMU's own ways to save memory read every page, holes too, and so take time and host RAM by the machine's
size. So QEMU writes only the devices' state, and `bases` the rest.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
from pathlib import Path

from torpor import sparse
from torpor.runtime import children
from torpor.runtime.base import DETAILS
from torpor.runtime.microvm import bases
from torpor.runtime.microvm.json_pipe import CallRefused, JsonPipe
from torpor.runtime.microvm.machine import DEVICES, DISK_BASE, MEMORY, STATE, VERSION, Machine

SAVING = "saving"  # the FIFO that the devices' state comes through

_MAX_STATE = 64 << 20
_TIMEOUT_SECONDS = 120


async def save(
    machine: Machine, monitor: JsonPipe, qemu: int, instance: Path, folder: Path, run: str = "/run"
) -> None:
    """Write the checkpoint into `folder`. `run` is QEMU's own path for `instance`/run.

    Even a stopped machine's serial ports write to its memory. But while QEMU writes the devices' state it
    does nothing else. So that goes to a small pipe, which is read only once the rest has been copied.
    """
    with open(os.open(instance / "run" / SAVING, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        capacity = fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, bases.PAGE)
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
    sparse.copy_file(instance / STATE, folder / STATE)
    bases.save_disk(instance, folder)
    bases.save_memory(machine, qemu, instance, folder)
    mapped = [name for name in (MEMORY, DISK_BASE) if (folder / name).exists()]
    (folder / DETAILS).write_text(
        machine.model_copy(update={"version": VERSION, "mapped": mapped}).model_dump_json()
    )

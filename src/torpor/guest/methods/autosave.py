"""Background saves of the writable layer. The daemon decides when, and `..autosave` does the work."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from typing import Any

from .. import steps
from ..agent import agent
from ..autosave import wire
from ..autosave.changes import UPPER, Change, Changes, mount_upper
from ..autosave.copier import Copier
from ..autosave.mapped import mappable, mount_proc
from ..autosave.save import Save
from ..streams import Stream
from ..trees.tar import Parts
from ..trees.walk import closing, open_folder
from .kernel import is_linux

_FEW_FILES, _AUDIT_SHARE = 2000, 0.02  # with more files than that, audits get this share of the time


class _State:
    def __init__(self) -> None:
        self.linux = is_linux()
        mount_upper()
        mount_proc()
        self.changes = Changes(linux=self.linux)
        self.copier = Copier(self.changes)
        self.base: str | None = None  # the save that the changes are counted from
        self.audit_at = 0.0
        self.lock = asyncio.Lock()
        # A page by which the host tells the guest agent's memory from any program's. No child inherits it.
        self.marker = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.marker.madvise(mmap.MADV_DONTFORK)

    @property
    def audit_due(self) -> bool:
        return self.changes.links_in_doubt and time.monotonic() >= self.audit_at

    async def audit(self) -> None:
        began, self.changes.links_in_doubt = time.monotonic(), False
        try:
            files = sum([1 async for _ in steps.paced(self.copier.audit())])
        except BaseException:
            self.changes.links_in_doubt = True
            raise
        self.audit_at = began + (time.monotonic() - began) / _AUDIT_SHARE if files > _FEW_FILES else 0

    async def flush(self) -> None:
        """Flush the disk on Linux, so that the host sees writes that were made through a mapping."""

        def sync() -> None:
            with closing(open_folder(UPPER)) as disk:
                ctypes.CDLL(None).syncfs(disk)

        if self.linux:
            await asyncio.to_thread(sync)


_state: _State


@agent.on_boot
async def track_changes() -> None:
    global _state
    _state = _State()


@contextlib.contextmanager
def untracked(parts: Parts) -> Iterator[None]:
    """Keep a change out of the next save.

    It is for changes that the guest agent makes again at each start.
    """
    _state.changes.collect()
    was_pending = parts in _state.changes.pending
    yield
    _state.changes.collect()
    if not was_pending and _state.changes.pending.get(parts) is Change.MODIFIED:
        del _state.changes.pending[parts]


@agent.method("autosave.status")
async def status(stream: Stream) -> dict[str, Any]:
    """Report the count of changes, and whether any has come since the save `base`."""
    _state.changes.collect()
    if _state.changes.count == stream.params["count"]:
        await _state.flush()
    changed = bool(_state.changes.pending) or _state.audit_due
    return {"count": _state.changes.count, "changed": changed, "base": _state.base}


@agent.method("autosave.mappable")
async def any_mappable(stream: Stream) -> dict[str, Any]:
    """Report whether any file can change with no event (`found`), and whether any has `changed`."""
    found = any([parts async for parts in steps.paced(mappable())])
    _state.changes.collect()
    return {"found": found, "changed": bool(_state.changes.pending)}


@agent.method("autosave.save")
async def save(stream: Stream) -> None:
    """Run the steps that the daemon sends, until it says that the save is `done` and gives its name.

    The daemon names the save that it builds on, and first sends the digests of the blocks in it.
    """
    changes, copier = _state.changes, _state.copier
    async with _state.lock:
        work, saved = Save(stream, changes, copier, linux=_state.linux), False
        try:
            for start in range(0, stream.params["digest_bytes"], 1 << 16):
                copier.begin(
                    await stream.receive_exactly(min(1 << 16, stream.params["digest_bytes"] - start))
                )
                await asyncio.sleep(0)
            if _state.base is None or stream.params["base"] != _state.base:
                changes.mark((), Change.REPLACED)
            while (request := await stream.receive_message()) and "done" not in request:
                await stream.send(wire.message(wire.REPLY, await _run_step(work, request)))
            if request:
                _state.base, saved = request["done"], True
        finally:
            copier.end(saved=saved)
            if not saved:
                work.abandon()


def _marker() -> int:
    _state.marker[0] = 1  # so that it is mapped on the host too
    return ctypes.addressof(ctypes.c_char.from_buffer(_state.marker))


@agent.method("autosave.marker")
async def marker(stream: Stream) -> dict[str, Any]:
    return {"marker": _marker()}


async def _run_step(work: Save, request: dict[str, Any]) -> dict[str, Any]:
    _state.changes.collect()
    if _state.audit_due and not request.get("stall"):
        await _state.audit()
    if request["step"] == "copy":
        caught_up = await work.copy()
        await _state.flush()
        return {"caught_up": caught_up, "marker": _marker()}
    whole = await (work.cut_stalled(request["stall"]) if request.get("stall") else work.cut())
    disk = os.statvfs(UPPER)
    return {"whole": whole, "used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize}

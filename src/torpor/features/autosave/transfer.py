"""Runs one background save: sends the guest agent its steps, and writes its frames to a chain of segments."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, Field

from torpor import faults
from torpor.channel import Stream
from torpor.checkpoints import manifest
from torpor.checkpoints.segments.chain import TABLE
from torpor.checkpoints.segments.writer import Writer
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import saving
from torpor.core.lifecycle.commits import Change, commit
from torpor.core.slots import OvertakenError, Slot
from torpor.errors import DamagedError, TorporError
from torpor.guest.autosave import wire
from torpor.records import checkpoints
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxFields, State
from torpor.units import MIB

T = TypeVar("T")

_MAX_FRAME = 64 * MIB  # the record of a file of nearly 200 GiB
_STEP_SECONDS = 3600
_AGENT_SHARE = 0.65  # of a stall; the rest is for getting in and out of it


class _Reply(BaseModel):
    caught_up: bool = False
    marker: int = 0
    whole: bool = False
    used: int = Field(default=0, ge=0)


class BackgroundSave:
    """One save. Make it with `begin`, then `copy` and `cut` until a cut succeeds, and `finish`."""

    _writer: Writer
    _stream: Stream

    def __init__(self, host: Host, slot: Slot, guest: Guest) -> None:
        self._host, self._slot, self._guest = host, slot, guest
        self._thread = ThreadPoolExecutor(1, "autosave")  # so that clean-up comes after cancelled work
        self._cleanup = contextlib.ExitStack()
        self._committing = asyncio.Lock()
        self._unread, self._replies = bytearray(), list[_Reply]()
        self._base: str | None = None
        self._marker = self._used = 0
        self._moment, self._head = 0.0, slot.record.checkpoint_id  # as of the latest cut

    @classmethod
    @contextlib.asynccontextmanager
    async def begin(
        cls, host: Host, slot: Slot, guest: Guest, *, afresh: bool
    ) -> AsyncIterator[BackgroundSave]:
        """Start a save that builds on the sandbox's former one, or on its fork source's, unless `afresh`."""

        def bases(connection: sa.Connection) -> list[CheckpointRecord]:
            owners = () if afresh else filter(None, (slot.id, slot.record.source_id))
            return [each for owner in owners for each in checkpoints.autosaves(connection, owner)[-1:]]

        self = cls(host, slot, guest)
        try:
            digests = await self._run(self._prepare, await host.records.read(bases))
            params = {"base": self._base, "digest_bytes": len(digests)}
            with guest.channel.open("autosave.save", params) as self._stream:
                self._stream.widen()
                async with asyncio.timeout(_STEP_SECONDS):
                    await self._stream.send(digests)
                yield self
        finally:
            await host.tasks.shielded(self._close())

    async def _close(self) -> None:
        """Remove what the save has left. It waits for a commit, which outlives a cancelled save."""
        try:
            async with self._committing:
                await self._run(self._cleanup.close)
        finally:
            self._thread.shutdown(wait=False)

    async def copy(self) -> bool:
        """Take in what has changed, while programs run. False if they write as fast as that goes."""
        reply = await self._ask(step="copy")
        self._marker = reply.marker
        return reply.caught_up

    async def cut(self, stall: float = 0) -> bool:
        """Try to make the copy one of the present moment, with programs stalled for up to `stall` seconds."""
        self._moment, self._head = self._host.clock.now(), self._slot.record.checkpoint_id
        if not stall:
            reply = await self._ask(step="cut")
        elif not (reply := await self._cut_stalled(stall)).whole:
            return False
        self._used = reply.used
        return reply.whole

    async def _cut_stalled(self, seconds: float) -> _Reply:
        """Cut with programs stalled.

        The guest agent answers twice: when programs may go on, and when it has checked the copy.
        """
        asked: list[asyncio.Task[_Reply]] = []

        async def catch_up() -> None:
            asked.append(asyncio.create_task(self._ask(step="cut", stall=_AGENT_SHARE * seconds)))
            await asyncio.wait(asked)

        try:
            stood_still = await self._guest.stall(self._marker, seconds, catch_up)
            if not asked:
                return _Reply()
            await asked[0]
        finally:
            for task in asked:
                task.cancel()
        reply = await self._reply()
        return reply if stood_still else _Reply()

    async def finish(self, *, always: bool) -> bool:
        """Make the copy durable, unless the newest saved files are the same and `always` is not set.

        False if a checkpoint was taken meanwhile, since then nobody knows which of the two is newer.
        """
        name, newest = self._base, True
        if self._writer.records or always or self._slot.record.autosave_id != name:
            name, newest = await self._host.tasks.shielded(self._commit())
        async with asyncio.timeout(_STEP_SECONDS):
            await self._stream.send_message({"done": name})
            await self._stream.result()
        return newest

    async def _commit(self) -> tuple[str, bool]:
        """Seal the save and record it.

        The lock is held only for the record, so that no call waits for the disk.
        """
        host, slot = self._host, self._slot
        draft = saving.draft(host, slot.record, CheckpointKind.AUTOSAVE, memory=False)
        async with self._committing, draft as new:
            await self._run(self._writer.finish, self._used)
            faults.point("autosave-written")
            await self._run(self._writer.folder.rename, host.checkpoints.folder(new.id))
            made = await saving.seal(host, new, self._writer.inherited)
            async with host.slots.locked_to_save(slot.id):
                if slot.guest is not self._guest or slot.record.state is not State.RUNNING or slot.replay:
                    raise OvertakenError
                await host.cluster.share_aside(slot, made)
                made = dataclasses.replace(made, parent_id=slot.record.checkpoint_id, created_at=self._moment)
                newest = slot.record.checkpoint_id == self._head or slot.record.autosave_id is not None
                values: SandboxFields = {"autosave_id": made.id, "files_saved_at": made.created_at}
                await commit(host, Change(slot, None, adds=[made], **values if newest else {}))
                faults.point("autosave-recorded")
        return made.id, newest

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except ValueError as error:
            raise _malformed(str(error)) from error

    async def _ask(self, **order: object) -> _Reply:
        await self._stream.send_message(order)
        return await self._reply()

    async def _reply(self) -> _Reply:
        self._guest.copied_at = math.inf
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                while not self._replies:
                    if not (data := await self._stream.receive()):
                        raise _malformed("it ended the save early")
                    await self._run(self._take, data)
        finally:
            self._guest.copied_at = self._host.clock.steady()
        return self._replies.pop(0)

    def _prepare(self, bases: list[CheckpointRecord]) -> bytes:
        """Open the writer on the first base that is sound. Returns the digests of its blocks."""
        for base in (*bases, None):
            folder = self._host.checkpoints.stage()
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                self._writer = Writer(folder, self._slot.record.build.disk_mb, self._files_of(base))
            except (DamagedError, FileNotFoundError):  # it is on another host, or has just been superseded
                if base is None:
                    raise
            else:
                self._cleanup.callback(self._writer.close)
                saving.link_layer(self._guest, folder)
                self._base = base.id if base else None
                break
        return b"".join(self._writer.digests)

    def _files_of(self, base: CheckpointRecord | None) -> dict[Path, manifest.File]:
        """The verified files of a base. Data is read only if it has been written to since it was sealed."""
        if base is None:
            return {}
        folder = self._host.checkpoints.folder(base.id)
        sealed_at = (folder / manifest.NAME).stat().st_mtime_ns

        def doubted(name: str) -> bool:
            return name.endswith(TABLE) or (folder / name).stat().st_mtime_ns > sealed_at

        found = self._host.checkpoints.manifest(base.id, base.digest)
        self._host.checkpoints.verify_flat(base.id, found, to_restore=False, wanted=doubted)
        return {folder / name: file for name, file in found.files.items()}

    def _take(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) - start >= wire.HEADER.size:
            kind, length = wire.HEADER.unpack_from(unread, start)
            if length > (wire.DIGEST_BYTES + wire.BLOCK_BYTES if kind == wire.BLOCK else _MAX_FRAME):
                raise ValueError(f"a frame has {length} bytes")
            if (end := start + wire.HEADER.size + length) > len(unread):
                break
            body, start = bytes(unread[end - length : end]), end
            if kind == wire.BLOCK and length > wire.DIGEST_BYTES:
                self._writer.add_block(body[: wire.DIGEST_BYTES], body[wire.DIGEST_BYTES :])
            elif kind == wire.RECORD:
                self._writer.add_record(body)
            elif kind == wire.REPLY and len(self._replies) < 2:
                self._replies.append(_Reply.model_validate_json(body))
            else:
                raise ValueError("a frame is out of place")
        del unread[:start]


def _malformed(why: str) -> TorporError:
    return TorporError(f"its agent sent files that make no sense: {why[:200]}", code="save_failed")

"""Lists the files that differ between two moments of a sandbox.

Each side lists how it differs from the image, in the same order, so the two lists merge as they come. A
checkpoint is listed by a throwaway guest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import stat
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Literal, NamedTuple

from pydantic import BaseModel

from torpor.channel import Channel
from torpor.core.host import Host, operation
from torpor.core.lifecycle import calls, history, launching, resting
from torpor.features.files import guest_files
from torpor.guest.paths import type_of
from torpor.records.sandboxes import RESTING, SandboxRecord, State


class Difference(BaseModel):
    path: str
    kind: Literal["added", "modified", "removed"]
    type: str


class _Row(NamedTuple):
    order: list[bytes]
    path: str
    now: str | None
    in_image: str | None


async def _rows(sandbox_id: str, channel: Channel, under: str) -> AsyncGenerator[_Row, None]:
    with channel.open("layer.list", {"under": under}) as stream:
        async for reply in guest_files.json_lines(sandbox_id, stream):
            match reply:
                case [str(path), str() | None as now, str() | None as in_image]:
                    with contextlib.suppress(UnicodeError):
                        yield _Row(path.encode(errors="surrogateescape").split(b"/"), path, now, in_image)
                case _:
                    raise guest_files.protocol_error(sandbox_id)


def _difference(path: str, before: str | None, after: str | None) -> Difference:
    mode = stat.S_IFREG
    with contextlib.suppress(ValueError):
        mode = int((after or before or "").partition(" ")[0], 8) & 0xFFFF
    kind: Literal["added", "modified", "removed"]
    kind = "added" if before is None else "removed" if after is None else "modified"
    return Difference(path=path, kind=kind, type=type_of(mode))


@operation
async def standing_on(host: Host, sandbox_id: str) -> str | None:
    """The checkpoint that holds the files of a sandbox that does not run."""
    async with host.slots.locked(sandbox_id) as slot:
        if slot.record.state in RESTING:
            await resting.ensure_saved(host, slot)
        return slot.record.checkpoint_id if slot.record.state in (*RESTING, State.STOPPED) else None


@contextlib.asynccontextmanager
async def opened(host: Host, record: SandboxRecord, checkpoint_id: str | None) -> AsyncIterator[Channel]:
    """A channel to a throwaway guest with the checkpoint's files, or with None to the running sandbox."""
    if checkpoint_id is None:
        yield await calls.channel(host, record.id, "diff")
        return
    async with launching.pinned(host, checkpoint_id) as checkpoint:
        then = dataclasses.replace(record, spec=checkpoint.spec)
        async with launching.scratch(host, then, checkpoint) as guest:
            yield guest.channel


@contextlib.asynccontextmanager
async def _as_created(host: Host, record: SandboxRecord) -> AsyncIterator[Channel]:
    async with launching.scratch(host, record, None) as guest:
        yield guest.channel


async def diff(
    host: Host, record: SandboxRecord, checkpoint: str, *, to: str | None = None, under: str = "/"
) -> AsyncGenerator[Difference, None]:
    """Yield the differences from a checkpoint to a later one or to the present, by path. It wakes nothing."""
    under = guest_files.check_path(under)
    first = (await history.find_own(host, record, checkpoint)).id
    second = (await history.find_own(host, record, to)).id if to else await standing_on(host, record.id)
    async with contextlib.aclosing(between(host, record, first, second, under)) as found:
        async for difference in found:
            yield difference


async def between(
    host: Host, record: SandboxRecord, first: str | None, second: str | None, under: str = "/"
) -> AsyncGenerator[Difference, None]:
    """Like `diff`, for ids. None is the sandbox's creation as `first`, and the present as `second`."""
    if first and first == second:
        return
    async with (
        opened(host, record, second) as later,
        opened(host, record, first) if first else _as_created(host, record) as earlier,
        contextlib.aclosing(_rows(record.id, earlier, under)) as olds,
        contextlib.aclosing(_rows(record.id, later, under)) as news,
    ):
        old, new = await anext(olds, None), await anext(news, None)
        while found := [row for row in (old, new) if row]:
            least = min(found, key=lambda row: row.order)
            before = after = least.in_image
            if old and old.order == least.order:
                before, old = old.now, await anext(olds, None)
            if new and new.order == least.order:
                after, new = new.now, await anext(news, None)
            if before != after:
                yield _difference(least.path, before, after)

"""Reads guarded files through the guest agent, and checks what it reports."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Sequence

from pydantic import BaseModel, Field, ValidationError

from torpor.channel import Channel
from torpor.errors import LimitError, NotFoundError, TorporError, UnavailableError
from torpor.features.approvals.asks import Path
from torpor.records.approvals import Guard
from torpor.units import MIB

KEPT_OF_EACH, KEPT_IN_ALL = MIB, 4 * MIB
MAX_BYTES = 256 * MIB
_SECONDS_FOR_EACH = 60


class _GuestReport(BaseModel):
    path: Path
    problem: str | None = None
    size: int = Field(default=0, ge=0)
    sha256: str = Field(default="", pattern="^[0-9a-f]{64}$")
    kept: int = Field(ge=0, le=KEPT_OF_EACH)


async def _read(channel: Channel, paths: Sequence[str], keep: int) -> list[tuple[_GuestReport, bytes]]:
    found: list[tuple[_GuestReport, bytes]] = []
    if not paths:
        return found
    params = {"paths": list(paths), "keep": keep, "keep_each": KEPT_OF_EACH, "limit": MAX_BYTES}
    try:
        with channel.open("asks.guards", params) as stream:
            for _ in paths:
                async with asyncio.timeout(_SECONDS_FOR_EACH):
                    report = _GuestReport.model_validate(await stream.receive_message(limit=1 << 16))
                    if (keep := keep - report.kept) < 0:
                        raise ValueError("more bytes than were asked for")
                    found.append((report, await stream.receive_exactly(report.kept)))
    except TimeoutError:
        raise UnavailableError("its agent did not read the guarded files", code="agent_silent") from None
    except (ValidationError, ValueError) as error:
        raise TorporError("its agent sent nonsense about a guarded file", code="protocol_error") from error
    return found


async def copy(channel: Channel, paths: Sequence[str]) -> list[tuple[Guard, bytes]]:
    copies = []
    for report, content in await _read(channel, paths, KEPT_IN_ALL):
        if report.problem is not None:
            why = report.problem[:200]
            message = f"cannot guard {report.path!r} ({why}); name a file that exists in the sandbox"
            raise NotFoundError(message, code="guard_not_found")
        if report.size > MAX_BYTES:
            message = (
                f"cannot guard {report.path!r}, which is over {MAX_BYTES // MIB} MiB; guard a smaller file"
            )
            raise LimitError(message, code="guard_too_large")
        whole = len(content) >= report.size
        # Where the reviewer sees it all, the digest is that of what they see.
        digest = hashlib.sha256(content).hexdigest() if whole else report.sha256
        copies.append((Guard(report.path, report.size, digest, truncated=not whole), content))
    return copies


async def find_change(channel: Channel, guards: Sequence[Guard]) -> str | None:
    """Describe the first guarded file that has changed or gone since the question, or return None."""
    found = await _read(channel, [guard.path for guard in guards], 0)
    for guard, (report, _) in zip(guards, found, strict=True):
        if report.sha256 != guard.sha256:
            return f"{guard.path} has {'gone' if report.problem else 'changed'} since the question was asked"
    return None

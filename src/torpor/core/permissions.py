"""Checks which sandboxes and checkpoints the caller may use, and whose values it may read.

`Host.find` and `history.find` ask here, so whatever looks one up for an agent key is held to its ceiling.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.ids import is_recovered_name
from torpor.core.principal import Principal, Role
from torpor.errors import ForbiddenError
from torpor.network.rules import Target, beyond, parse_rules, rules_for
from torpor.records import approvals, groups, sandboxes
from torpor.records.checkpoints import CheckpointRecord
from torpor.records.database import Records
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import HEADER_RULES

HIDDEN = "[hidden]"  # stands for a value that the caller may not read

Subject = SandboxRecord | CheckpointRecord
_Rules = tuple[str, ...] | None

# By id, the sandboxes that the present request has looked up as an agent. `OpenRequests` watches them.
admitted: ContextVar[dict[str, Principal] | None] = ContextVar("admitted", default=None)

_FEW_RULES = 8  # quicker to compare than to hand to a thread
_comparer = ThreadPoolExecutor(1, "ceilings")  # more threads would take the interpreter from the event loop


def egress_excess(rules: Sequence[str] | None, limit: Sequence[str] | None) -> str:
    """Describe what the rules allow and the limit does not. None stands for the open internet."""
    return _egress_excess(*(None if each is None else tuple(each) for each in (rules, limit)))


@functools.lru_cache(256)  # an agent's every call asks again
def _egress_excess(rules: _Rules, limit: _Rules) -> str:
    if rules == limit:
        return ""
    asked, allowed = (None if each is None else parse_rules(each) for each in (rules, limit))
    found = beyond(asked, allowed)
    return "the open internet" if found and rules is None else ", ".join(found[:10])


async def compared(records: Iterable[SandboxRecord]) -> AsyncIterator[SandboxRecord]:
    """Yield each record once its comparison with the caller's ceiling is cached.

    A page of long rule lists takes seconds to compare, so that is done in a thread.
    """
    who, loop = principal.agent(), asyncio.get_running_loop()
    for record in records:
        rules = record.spec.egress or ()
        if who and len(rules) + len(who.egress or ()) > _FEW_RULES:
            await loop.run_in_executor(_comparer, egress_excess, record.spec.egress, who.egress)
        yield record


def _excess(who: Principal, subject: Subject, approved: Collection[str] = ()) -> str:
    """Describe what the sandbox or checkpoint has beyond the key's ceiling. Empty if nothing."""
    if is_recovered_name(subject.name) and subject.agent_id is None:
        return "was found by a repair and may be another project's"
    spec = subject.spec
    rules = None if spec.egress is None else [rule for rule in spec.egress if rule not in approved]
    if excess := egress_excess(rules, who.egress):
        return f"may reach {excess}"
    if secrets := sorted(set(spec.secrets) - set(who.secrets)):
        return f"has the secret {', '.join(secrets)}"
    if spec.mounts or spec.settled().mounts:
        return "has a folder of the host"
    if spec.extra.get(HEADER_RULES) and subject.agent_id != principal.agent_id():
        return "has another key's header rules"  # their values may be tokens
    return ""


def _sandbox_id(subject: Subject) -> str:
    return subject.sandbox_id if isinstance(subject, CheckpointRecord) else subject.id


async def _obstacle(records: Records, subject: Subject) -> str:
    """The caller's `_excess`, less what a reviewer has allowed always in a sandbox that the caller made."""
    if (who := principal.agent()) is None or not (excess := _excess(who, subject)):
        return ""
    if subject.agent_id != principal.agent_id():
        return excess
    asked = approvals.table.c
    always = asked.sandbox_id == _sandbox_id(subject), asked.always, asked.status == approvals.Status.APPROVED
    allowed = await records.read(lambda c: c.scalars(sa.select(asked.allow).where(*always)).all())
    return _excess(who, subject, {str(rule) for each in allowed for rule in rules_for(Target.parse(each[0]))})


async def require_usable(records: Records, subject: Subject) -> None:
    who, watched = principal.agent(), admitted.get()
    if who and watched is not None and isinstance(subject, SandboxRecord):
        watched[subject.id] = who
    if obstacle := await _obstacle(records, subject):
        what = f"checkpoint {subject.id}" if isinstance(subject, CheckpointRecord) else "it"
        raise ForbiddenError(
            f"{what} {obstacle}, which is beyond this agent key's ceiling; "
            "use another, or ask an admin for a key with a higher ceiling",
            sandbox_id=_sandbox_id(subject),
        )
    if who and isinstance(subject, SandboxRecord) and subject.group_id:
        await require_usable_group(records, subject.group_id)


async def require_usable_group(records: Records, group_id: str) -> None:
    """Refuse an agent key a group with a member beyond its ceiling, since every member reaches that one."""
    if principal.agent() is None:
        return
    async for member in compared(await records.read(lambda c: groups.members(c, group_id))):
        if obstacle := await _obstacle(records, member):
            raise ForbiddenError(
                f"sandbox {member.id} of the group {group_id} {obstacle}, which is beyond this agent key's "
                "ceiling; use another group, or ask an admin for a key with a higher ceiling",
                sandbox_id=member.id,
            )


async def unusable(records: Records, sandbox_ids: Collection[str]) -> set[str]:
    """Those of these sandboxes that are beyond the caller's ceiling."""
    if principal.agent() is None or not sandbox_ids:
        return set()
    found = await records.read(lambda c: sandboxes.where(c, sandboxes.table.c.id.in_(sandbox_ids)))
    return set(sandbox_ids) - {
        each.id async for each in compared(found) if not await _obstacle(records, each)
    }


def may_read_env(record: SandboxRecord) -> bool:
    if who := principal.agent():
        return record.agent_id == principal.agent_id() or not _excess(who, record)
    return (who := principal.current.get()) is not None and who.role is Role.ADMIN

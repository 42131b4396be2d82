"""Limits what an agent key may give a sandbox, and do to an admin's.

The checks are lifecycle hooks, so no route can get round them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.feature import Feature
from torpor.core.permissions import egress_excess
from torpor.core.principal import Principal
from torpor.errors import ForbiddenError
from torpor.features.egress.feature import DENIED
from torpor.features.timers import run_timeout
from torpor.features.volumes import store
from torpor.network.rules import parse_rules
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import HEADER_RULES, Spec

_MAKERS_OWN = ("env", "secrets", "volumes", "mounts", "disk_mb", "recover")  # in an admin's sandbox


class KeyPolicy(Feature):
    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        spec = record.spec
        if who := principal.agent():
            if origin is not None:
                _refuse_widening(origin, spec)
            elif spec.egress is None and who.egress is not None:
                spec = spec.changed(egress=list(who.egress))
            _refuse_excess(who, spec)
            if origin is None or spec.volumes is not origin.volumes:  # inherited ones become read-only
                await self._refuse_admins_volumes(record)
        return spec

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        if who := principal.agent():
            for name in _MAKERS_OWN:
                if getattr(record.spec, name) != getattr(former, name):
                    principal.require_agent_made(
                        record.agent_id, f"sandbox {record.id}", f"change the {name} of"
                    )
            _refuse_secrets(who, set(record.spec.secrets) - set(former.secrets))
            await self._refuse_admins_volumes(record, kept=former.volumes.values())
        return record.spec

    async def _refuse_admins_volumes(self, record: SandboxRecord, kept: Collection[str] = ()) -> None:
        uses = [use for use in store.check_uses(record.spec.volumes).values() if str(use) not in kept]
        for use in uses:
            principal.require_known_project(use.name, "volume")
        if names := [use.name for use in uses if use.writable]:
            for volume in await self.host.records.read(
                lambda connection: [store.require(connection, record.project_id, name) for name in names]
            ):
                principal.require_agent_made(volume.agent_id, f"the volume {volume.name}", "write to")

    def replacing(self, record: SandboxRecord) -> None:
        if who := principal.agent():
            principal.require_agent_made(record.agent_id, f"sandbox {record.id}", "replace the state of")
            _refuse_excess(who, record.spec)

    def row_updated(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if who := principal.agent():
            _refuse_widening(before.spec, after.spec)
            _refuse_secrets(who, set(after.spec.secrets) - set(before.spec.secrets))
            _refuse_header_rules(before, after)
            if verb := _takeover(before, after):
                principal.require_agent_made(before.agent_id, f"sandbox {before.id}", verb)


def _refuse_header_rules(before: SandboxRecord, after: SandboxRecord) -> None:
    """Refuse new header rules in a sandbox that this key did not make.

    They would serve the sandbox's maker, and close it to every other agent.
    """
    former, rules = (each.spec.extra.get(HEADER_RULES) for each in (before, after))
    if rules and rules != former and before.agent_id != principal.agent_id():
        raise ForbiddenError(
            "an agent key may set header rules only in a sandbox that it made; fork it, or create another",
            sandbox_id=before.id,
        )


def _takeover(before: SandboxRecord, after: SandboxRecord) -> str | None:
    """The verb for a change that ends a sandbox, now or later, or that changes how it is found."""
    if after.state is State.TERMINATED:
        return "terminate"
    if (before.name, before.labels) != (after.name, after.labels):
        return "rename or relabel"
    if _is_sooner(after.expires_at, before.expires_at):
        return "shorten the life of"
    if (timeout := run_timeout.timeout_of(after)) and timeout.then == "terminate":
        former, same_state = run_timeout.timeout_of(before), before.state is after.state
        if _is_sooner(timeout.seconds, former.seconds if former else None) or (
            same_state and _is_sooner(run_timeout.end_of(after), run_timeout.end_of(before))
        ):
            return "shorten the life of"
    return None


def _is_sooner(moment: float | None, former: float | None) -> bool:
    """Whether `moment` comes before `former`, where None means never."""
    return moment is not None and (former is None or moment < former)


def _addresses(rules: Sequence[str] | None) -> list[str]:
    return [str(rule) for rule in parse_rules(rules or []) if not isinstance(rule.hosts, str)]


def _refuse_widening(former: Spec, spec: Spec) -> None:
    asks = (former.unlisted, spec.unlisted) == ("deny", "ask")
    reopened = sorted(set(former.extra.get(DENIED, ())) - set(spec.extra.get(DENIED, ())))
    excess = egress_excess(spec.egress, former.egress) or ", ".join(reopened[:10])
    if former.extra.get(DENIED) and not excess:  # naming an address opens it, and * does not name it
        excess = egress_excess(_addresses(spec.egress), _addresses(former.egress))
    if excess := excess or ("unlisted='ask'" if asks else ""):
        raise ForbiddenError(f"an agent key may narrow egress but not widen it; ask an admin for {excess}")


def _refuse_excess(who: Principal, spec: Spec) -> None:
    if excess := egress_excess(spec.egress, who.egress):
        raise ForbiddenError(
            f"the egress ceiling of the key {who.name} does not allow {excess}; "
            "narrow the sandbox's egress, or ask an admin for a key with a higher ceiling"
        )
    _refuse_secrets(who, spec.secrets)


def _refuse_secrets(who: Principal, names: Collection[str]) -> None:
    if others := sorted(set(names) - set(who.secrets)):
        raise ForbiddenError(
            f"the key {who.name} may not use the secret {', '.join(others)}; "
            "an admin lists a key's secrets with `torpor key create --secret`"
        )

"""What an agent key may give a sandbox. These are hooks, so that no route can get round them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.feature import Feature
from torpor.core.features.egress import DENIED
from torpor.core.principal import Principal, Role
from torpor.errors import ForbiddenError
from torpor.network.rules import beyond, parse_rules
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Spec


class Ceilings(Feature):
    comes_first = True

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        spec = record.spec
        if who := _agent():
            if origin is not None:
                _refuse_widening(origin, spec)
            elif spec.egress is None and who.egress is not None:
                spec = spec.changed(egress=list(who.egress))
            _refuse_excess(who, spec)
        return spec

    def replacing(self, record: SandboxRecord) -> None:
        if who := _agent():
            _refuse_excess(who, record.spec)

    def written(self, connection: sa.Connection, before: SandboxRecord, after: SandboxRecord) -> None:
        if who := _agent():
            _refuse_widening(before.spec, after.spec)
            _refuse_secrets(who, set(after.spec.secrets) - set(before.spec.secrets))


def _agent() -> Principal | None:
    who = principal.current.get()
    return who if who is not None and who.role is Role.AGENT else None


def _excess(rules: Sequence[str] | None, limit: Sequence[str] | None) -> str:
    if rules == limit:
        return ""
    asked, allowed = (None if each is None else parse_rules(each) for each in (rules, limit))
    found = beyond(asked, allowed)
    return "the open internet" if found and rules is None else ", ".join(found[:10])


def _addresses(rules: Sequence[str] | None) -> list[str]:
    return [str(rule) for rule in parse_rules(rules or []) if not isinstance(rule.hosts, str)]


def _refuse_widening(former: Spec, spec: Spec) -> None:
    asks = (former.unlisted, spec.unlisted) == ("deny", "ask")
    reopened = sorted(set(former.extra.get(DENIED, ())) - set(spec.extra.get(DENIED, ())))
    excess = _excess(spec.egress, former.egress) or ", ".join(reopened[:10])
    if former.extra.get(DENIED) and not excess:  # naming an address opens it, and * does not name it
        excess = _excess(_addresses(spec.egress), _addresses(former.egress))
    if excess := excess or ("unlisted='ask'" if asks else ""):
        raise ForbiddenError(f"an agent key may narrow egress but not widen it; ask an admin for {excess}")


def _refuse_excess(who: Principal, spec: Spec) -> None:
    if excess := _excess(spec.egress, None if who.egress is None else list(who.egress)):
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

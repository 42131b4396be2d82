"""E2B's lists of what is allowed and denied, as egress rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from ipaddress import ip_network
from typing import Annotated, Any

from torpor.bounds import AtMost
from torpor.e2b.bodies import Body, Ignored, Word
from torpor.e2b.errors import unsupported
from torpor.errors import InvalidError
from torpor.features.egress.feature import DENIED
from torpor.features.secrets.feature import Secrets
from torpor.network.rules import FEW_RULES, MAX_RULES, parse_rules
from torpor.records.e2b import EXTRA
from torpor.records.spec import HEADER_RULES, Spec
from torpor.routes.access import Call

_ALL_TRAFFIC = "0.0.0.0/0"


class Transform(Body):
    headers: Annotated[dict[Word, Annotated[str, AtMost(64 << 10, "too_many_rules")]], FEW_RULES] = {}


class Rule(Body):
    transform: Transform = Transform()


class EgressOptions(Body):
    allow_out: Annotated[list[Word], FEW_RULES] | None = None
    deny_out: Annotated[list[Word], AtMost(MAX_RULES)] | None = None
    rules: Annotated[dict[Word, Annotated[list[Rule], AtMost(64)]], FEW_RULES] = {}
    dns_servers: Annotated[list[Word], AtMost(64)] = []
    egress_proxy: Ignored = None


@dataclasses.dataclass(frozen=True)
class Plan:
    egress: list[str] | None
    secrets: list[str]
    extra: dict[str, Any]
    settings: dict[str, Any]

    def applied_to(self, spec: Spec) -> Spec:
        former = spec.extra.get(EXTRA, {})
        kept = [name for name in spec.secrets if name not in former.get("quoted", ())]
        quoted = [name for name in self.secrets if name not in kept]
        extra = spec.extra | self.extra | {EXTRA: former | self.settings | {"quoted": quoted}}
        return spec.changed(egress=self.egress, secrets=kept + quoted, extra=extra)


def _ranges(entries: list[str]) -> list[str]:
    try:
        return [str(ip_network(entry.strip(), strict=False)) for entry in entries]
    except ValueError as error:
        raise InvalidError(f"denyOut takes addresses and ranges, not domains: {error}") from None


def _egress(allowed: list[str], denied: list[str], ceiling: Sequence[str] | None) -> list[str] | None:
    """Turn E2B's lists into egress rules. For a key with an egress limit, "everything" means that limit."""
    rules = parse_rules(allowed)
    if _ALL_TRAFFIC in map(str, rules):  # in E2B it covers names too
        return ["*", *allowed]
    # Whoever lists domains and denies nothing still means that others be shut out.
    if _ALL_TRAFFIC in denied or (not denied and any(isinstance(rule.hosts, str) for rule in rules)):
        return allowed
    if ceiling is None:
        return ["*", *allowed] if allowed else None
    return [*ceiling, *allowed]


async def plan(call: Call, body: EgressOptions, internet: bool | None) -> Plan:
    if body.egress_proxy is not None:
        raise unsupported(
            "egressProxy", "set HTTPS_PROXY for the daemon, which all sandboxes then go through"
        )
    if body.dns_servers:
        raise unsupported("dnsServers", "the daemon resolves each allowed name itself")
    denied = _ranges(body.deny_out or []) + ([_ALL_TRAFFIC] if internet is False else [])
    headers = {
        host: {name: value for rule in rules for name, value in rule.transform.headers.items()}
        for host, rules in body.rules.items()
    }
    sealed, secrets = (
        await call.host.use(Secrets).seal_headers(call.project_id, headers) if headers else (None, [])
    )
    extra = {DENIED: [] if _ALL_TRAFFIC in denied else denied, HEADER_RULES: sealed}
    settings = {"allow_out": body.allow_out, "deny_out": body.deny_out, "internet": internet}
    return Plan(_egress(body.allow_out or [], denied, call.who.egress), secrets, extra, settings)

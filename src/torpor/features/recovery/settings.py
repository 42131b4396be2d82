"""Settings for when to checkpoint in the background, and which hosts' requests are recorded."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from torpor.errors import InvalidError
from torpor.network.rules import Rule, Target, parse_rules
from torpor.records.spec import Spec
from torpor.settings import Duration, Section, Size

EXTRA = "recovery"  # in `Spec.extra`: a sandbox's own `intercept` and `idempotent` hosts


def normalise_hosts(hosts: Sequence[object]) -> list[str]:
    return [str(rule) for rule in parse_rules(hosts, "host")]


def _listed(value: Any) -> list[str]:
    try:
        return normalise_hosts(value.replace(",", " ").split() if isinstance(value, str) else value)
    except InvalidError as error:
        raise ValueError(error.message) from error


Hosts = Annotated[list[str], NoDecode, BeforeValidator(_listed)]


@functools.lru_cache(maxsize=256)
def _rules(hosts: tuple[str, ...]) -> tuple[Rule, ...]:
    return parse_rules(hosts, "host")


class RecoverySettings(Section):
    recovery_checkpoint_age: Duration = Field(default=60, gt=0)
    recovery_journal_size: Size = Field(default=16 << 20, gt=0)
    intercept_hosts: Hosts = []
    idempotent_hosts: Hosts = []  # they honour `Idempotency-Key`

    def intercepts(self, spec: Spec, target: Target) -> bool:
        return _lists(self.intercept_hosts, spec, "intercept", target) or self.honours_keys(spec, target)

    def honours_keys(self, spec: Spec, target: Target) -> bool:
        return _lists(self.idempotent_hosts, spec, "idempotent", target)


def _lists(general: list[str], spec: Spec, field: str, target: Target) -> bool:
    own = spec.extra.get(EXTRA, {}).get(field, ())
    return spec.recover and any(
        rule.matches(target) for hosts in (general, own) for rule in _rules(tuple(hosts))
    )

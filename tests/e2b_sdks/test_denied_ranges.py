"""Checked on the rules alone, since a public address must not be dialled."""

from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest

from torpor.errors import ForbiddenError
from torpor.network.flows import EgressHooks, Flow
from torpor.network.outbound import Outbound
from torpor.network.rules import Policy, Target, parse_rules


@pytest.fixture
def home():
    """No daemon is needed."""


async def route(rules, address):
    async def resolve(target):
        return (ip_address(address),)

    upstream = SimpleNamespace(mirrors=(), proxy_for=lambda *_, **__: None)
    policy = Policy(parse_rules(rules), denied=(ip_network("8.8.8.0/24"),))
    outbound = Outbound("sb", policy, SimpleNamespace(resolve=resolve, host_proxy=upstream), EgressHooks())
    return await outbound.route(Flow("sb", False, lambda: None), Target("name.test", 443))


async def test_a_denied_range_is_closed_unless_a_rule_names_the_address():
    with pytest.raises(ForbiddenError, match="denied range"):
        await route(["*"], "8.8.8.8")
    assert (await route(["*"], "8.8.4.4")).addresses and (await route(["*", "8.8.8.8"], "8.8.8.8")).addresses

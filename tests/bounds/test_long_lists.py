"""Stored lists of rules, which are within the bounds but slow to parse."""

import threading
from types import SimpleNamespace
from unittest import mock

from torpor.core import permissions, principal
from torpor.core.principal import Principal, Role
from torpor.features.secrets import sealing
from torpor.network.rules import Rule, Target
from torpor.records.secrets import SecretRecord
from torpor.records.spec import Spec


def test_a_secrets_hosts_are_not_parsed_for_each_connection():
    record = SecretRecord("p", "s", ["parsed-once.test", "http://plain.test:80"], "X-Key", None, None, "x", 0)
    with mock.patch.object(Rule, "parse", side_effect=Rule.parse) as parse:
        *_, credential = [sealing.credential(record, b"value") for _ in range(3)]
    assert parse.call_count == 2
    assert credential.is_for(Target("parsed-once.test", 443)) and credential.is_for(Target("plain.test", 80))
    assert credential.plain_hosts == (Rule("plain.test", 80),)


async def test_a_page_of_sandboxes_is_compared_with_a_ceiling_off_the_event_loop():
    threads, beyond = [], permissions.beyond

    def noting(*arguments):
        threads.append(threading.current_thread())
        return beyond(*arguments)

    page = [
        SimpleNamespace(name=None, agent_id=None, spec=Spec(egress=[f"h{n}.{domain}" for n in range(50)]))
        for domain in ("within.test", "beyond.test")
    ]
    token = principal.current.set(Principal("p", Role.AGENT, "a", "k", ("*.within.test",)))
    try:
        with mock.patch.object(permissions, "beyond", noting):
            assert [permissions.may_read_env(each) async for each in permissions.compared(page)] == [
                True,
                False,
            ]
    finally:
        principal.current.reset(token)
    assert len(threads) == 2 and threading.current_thread() not in threads

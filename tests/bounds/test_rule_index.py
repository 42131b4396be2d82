from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from torpor.network.rules import Rule, beyond, parse_rules

HOSTS = [
    *("*", "com", "*.com", "a.com", "*.a.com", "b.a.com", "*.b.a.com", "ba.com", "host.torpor.internal"),
    *("0.0.0.0/0", "0.0.0.0/1", "8.0.0.0/6", "8.0.0.0/8", "8.8.8.8", "10.0.0.0/7", "10.0.0.0/8"),
    *("10.1.0.0/16", "10.1.2.3", "127.0.0.1", "[::/0]", "[fc00::/6]", "[fd00::/8]", "[fd00::1]", "[2600::1]"),
]
RULES = st.lists(
    st.sampled_from([host + port for host in HOSTS for port in ("", ":80", ":443")]), max_size=12
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(RULES.map(parse_rules), RULES.map(parse_rules))
def test_the_index_agrees_with_comparing_every_pair(rules, ceiling):
    assert beyond(rules, ceiling) == [str(rule) for rule in rules if not any(c.covers(rule) for c in ceiling)]


def test_two_long_lists_are_not_compared_pair_by_pair():
    ceiling = parse_rules([each for n in range(250) for each in (f"*.n{n}.com", f"10.{n}.0.0/16")])
    rules = parse_rules([each for n in range(251) for each in (f"a.n{n}.com", f"10.{n}.0.1:80")])
    with mock.patch.object(Rule, "covers", autospec=True, side_effect=Rule.covers) as covers:
        assert beyond(rules, ceiling) == ["a.n250.com", "10.250.0.1:80"]
    assert covers.call_count <= len(rules)

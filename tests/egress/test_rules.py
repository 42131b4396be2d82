import socket
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torpor.errors import InvalidError, LimitError
from torpor.network import addresses
from torpor.network.rules import Rule, Target, beyond, parse_rules


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("https://Example.com/", "example.com"),
        ("example.com.", "example.com"),
        ("\ufeff EXAMPLE.com.:443\r\n", "example.com:443"),
        ("postgres://db.internal:5432", "db.internal:5432"),
        ("*.GitHub.com", "*.github.com"),
        ("*:443", "*:443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("10.1.0.0/16:80", "10.1.0.0/16:80"),
        ("10.1.2.3/32", "10.1.2.3"),
        ("[FD00::/8]:443", "[fd00::/8]:443"),
        ("fd00::1", "fd00::1"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
    ],
)
def test_a_rule_is_understood(entry, meaning):
    assert str(Rule.parse(entry)) == meaning


@pytest.mark.parametrize(
    "entry",
    [
        *("", ".", "a..b", "a b", "a,b", "-a.com", "*.", "a.*.com", "*a.com", "**.a.com", "*.10.0.0.1"),
        *(
            "a.com:0",
            "a.com:65536",
            "a.com:http",
            "a.com:",
            "a.com:1-5",
            "a.com:４４３",
            "a.com?x",
            "a\0.com",
        ),
        *("a.com/path", "https://a.com/path", "https://user@a.com", "10.0.0.0/33", "10.0.0.1/8", "10.0.0"),
        *("256.1.1.1", "2130706433", "0x7f.1", "010.0.0.1", "fe80::1%eth0", "a" * 64 + ".com", 443, None),
    ],
)
def test_a_malformed_rule_is_refused_by_name(entry):
    with pytest.raises(InvalidError) as caught:
        parse_rules(["fine.example", entry])
    assert caught.value.code == "invalid_rule"
    assert repr(entry) in caught.value.message


def test_lists_have_a_limit_and_text_is_not_a_list():
    with pytest.raises(LimitError, match="1000"):
        parse_rules(["a.com"] * 1001)
    with pytest.raises(InvalidError, match="give a list"):
        parse_rules("a.com")


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.text("ab*.:/[]019fé@ ", max_size=14) | st.text(max_size=10))
def test_any_text_is_refused_or_survives_being_stored(entry):
    try:
        rule = Rule.parse(entry)
    except InvalidError:
        return
    assert Rule.parse(str(rule)) == rule


@pytest.mark.parametrize(
    ("rule", "target", "expected"),
    [
        ("a.com", "A.com.:1", True),
        ("a.com", "x.a.com:1", False),
        ("a.com:443", "a.com:80", False),
        ("*.a.com", "x.y.a.com:1", True),
        ("*.a.com", "a.com:1", False),
        ("*.a.com", "xa.com:1", False),
        ("10.1.0.0/16", "10.1.2.3:1", True),
        ("10.1.0.0/16", "[::ffff:10.1.2.3]:1", True),
        ("10.1.0.0/16", "10.2.0.1:1", False),
        ("0.0.0.0/0", "a.com:1", False),
        ("127.0.0.1:80", "host.torpor.internal:80", True),
    ],
)
def test_matching(rule, target, expected):
    assert Rule.parse(rule).matches(Target.parse(target)) is expected


@pytest.mark.parametrize(
    "text",
    [
        *("127.0.0.2", "0.0.0.0", "10.0.0.1", "172.31.0.1", "192.168.1.1", "169.254.169.254", "100.64.0.1"),
        *(
            "224.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fd00::1",
            "fe80::1",
            "64:ff9b::a00:1",
            "2002:7f00:1::",
        ),
    ],
)
def test_a_closed_address_opens_only_to_a_rule_that_names_it(text):
    address = ip_address(text)
    assert addresses.closed_range(address) is not None
    assert Rule.parse(text).opens(address, 80)
    assert Rule(addresses.closed_range(address)).opens(address, 80)
    assert not any(Rule.parse(wide).opens(address, 80) for wide in ("*", "0.0.0.0/0", "::/0", "0.0.0.0/1"))
    assert not Rule(Rule.parse(text).hosts, 81).opens(address, 80)


@pytest.mark.parametrize("text", ["1.0.0.0", "172.32.0.0", "2600::", "64:ff9b::100:0"])
def test_public_addresses_are_in_no_closed_range(text):
    assert addresses.closed_range(ip_address(text)) is None


def test_the_daemon_knows_its_own_ports():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert addresses.daemon_listens_on(port)
    assert not addresses.daemon_listens_on(port)


def test_a_ceiling():
    ceiling = parse_rules(["*.a.com", "b.com:443", "10.0.0.0/8"])
    within = ["x.a.com:1", "*.x.a.com", "*.a.com", "b.com:443", "10.1.0.0/16"]
    outside = ["a.com", "*.com", "*", "b.com", "*.b.com:443", "10.0.0.0/7", "192.168.0.1"]
    assert beyond(parse_rules(within + outside), ceiling) == outside
    assert beyond(None, ceiling) == ["*"]
    assert beyond(parse_rules(["a.com", "1.0.0.0/8", "0.0.0.0/0", "127.0.0.1"]), None) == ["127.0.0.1"]
    assert beyond(parse_rules(["10.0.0.1"]), parse_rules(["0.0.0.0/0"])) == ["10.0.0.1"]

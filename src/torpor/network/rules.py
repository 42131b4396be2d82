"""Egress rules: what they mean, and the one spelling of a host that every check compares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from itertools import islice
from typing import Annotated, Literal

from torpor.bounds import AtMost
from torpor.errors import InvalidError, LimitError
from torpor.network.addresses import Address, Range, closed_range

MAX_RULES = 1000
HOST_ALIAS = "host.torpor.internal"  # a guest's name for the host's loopback, since 127.0.0.1 is its own
LOOPBACK = IPv4Address("127.0.0.1")

Unlisted = Literal["deny", "ask"]

_MAX_ENTRY = 300
_MAX_UNICODE = 20_000  # characters of such names in one list, since encoding them is slow
RuleText = Annotated[str, AtMost(_MAX_ENTRY, "invalid_rule", kind=InvalidError)]
FEW_RULES = AtMost(MAX_RULES, "too_many_rules", "use wildcards or ranges")
RuleList = Annotated[list[RuleText], FEW_RULES]  # as a request gives them

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)


def parse_host(text: str) -> str:
    """A name in lower-case ASCII without its trailing dot, or an address in its usual form."""
    if len(text) > _MAX_ENTRY:
        raise ValueError("the name is too long")
    if ":" in text:
        if "%" in text:
            raise ValueError("an address cannot have a zone")
        address = IPv6Address(text)
        return str(address.ipv4_mapped or address)
    if not text.isascii():
        import idna

        text = idna.encode(text, uts46=True).decode()  # its errors are ValueErrors
    name = text.lower().removesuffix(".")
    if _NUMBER.fullmatch(name.rpartition(".")[2]):
        # Resolvers read 2130706433 and 0x7f.1 as addresses. Only the dotted form is let through.
        try:
            return str(IPv4Address(name))
        except ValueError:
            raise ValueError("it is not an IPv4 address of four numbers from 0 to 255") from None
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError("it is not a host name")
    return name


def split_port(text: str) -> tuple[str, int | None]:
    if bracketed := re.fullmatch(r"\[([^]:]*:[^]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is None:
        return host, None
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("the port must be one number from 1 to 65535")
    return host, int(port)


def _join_port(host: str, port: int | None) -> str:
    return host if port is None else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Target:
    """Where a guest wants to go. `host` has been through `parse_host`. A DNS query has no port."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> Target:
        try:
            host, port = split_port(text)
            if port is None and default_port is None:
                raise ValueError("it has no port")
            return cls(parse_host(host), port or default_port)
        except ValueError as error:
            raise InvalidError(f"bad host {text[:_MAX_ENTRY]!r}: {error}", code="invalid_host") from None

    @cached_property
    def address(self) -> Address | None:
        """The address, if the host is one and needs no look-up."""
        if self.host == HOST_ALIAS:
            return LOOPBACK
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return _join_port(self.host, self.port)


@dataclass(frozen=True)
class Rule:
    """One egress rule. `hosts` is a name, `*.name`, `*` or a range. No port means every port."""

    hosts: str | Range
    port: int | None = None

    @classmethod
    def parse(cls, entry: object, what: str = "egress rule") -> Rule:
        try:
            if not isinstance(entry, str):
                raise ValueError("it must be text")
            if len(entry) > _MAX_ENTRY:
                raise ValueError(f"it is longer than {_MAX_ENTRY} characters")
            return cls._parse(entry.lstrip("\ufeff").strip())
        except ValueError as error:
            raise InvalidError(
                f"bad {what} {repr(entry)[:_MAX_ENTRY]}: {error}. Write a host, *.host, an address or a "
                "range such as 10.1.0.0/16, each with an optional :port",
                code="invalid_rule",
            ) from None

    @classmethod
    def _parse(cls, text: str) -> Rule:
        if scheme := _SCHEME.match(text):
            text = text[scheme.end() :]
        text = text.removesuffix("/")
        if "@" in text:
            raise ValueError("it cannot hold a user name")
        if "/" in text:
            # A path is refused, not dropped: whoever wrote it expects less to be allowed than would be.
            is_range = re.fullmatch(
                r"[0-9.]+/[0-9]+(:.*)?|\[?[0-9a-fA-F:]*:[0-9a-fA-F:]*/[0-9]+(\].*)?", text
            )
            if scheme or not is_range:
                raise ValueError("it covers a whole host and cannot have a path")
            host, port = split_port(text)
            return cls(ip_network(host), port)
        host, port = split_port(text)
        if host == "*":
            return cls(host, port)
        wild = host.startswith("*.")
        if "*" in host[wild:]:
            raise ValueError("* can only stand for the start of a name, as in *.example.com")
        name = parse_host(host.removeprefix("*."))
        if name == HOST_ALIAS or Target(name, port).address is None:
            return cls(f"*.{name}" if wild else name, port)
        if wild:
            raise ValueError("an address cannot have a wildcard")
        return cls(ip_network(name), port)

    def matches(self, target: Target) -> bool:
        if self.port is not None and target.port is not None and self.port != target.port:
            return False
        if not isinstance(self.hosts, str):
            return target.address is not None and target.address in self.hosts
        if self.hosts.startswith("*"):
            return target.host.endswith(self.hosts[1:])
        return target.host == self.hosts

    def opens(self, address: Address, port: int | None) -> bool:
        """Whether this rule names a closed address. 0.0.0.0/0 holds 127.0.0.1 but does not name it."""
        if isinstance(self.hosts, str) or self.port not in (None, port) or address not in self.hosts:
            return False
        closed = closed_range(address)
        return self.hosts.prefixlen >= (closed.prefixlen if closed else 8)

    def covers(self, other: Rule) -> bool:
        """Whether `other` allows nothing that this rule does not."""
        if self.port not in (None, other.port):
            return False
        if isinstance(other.hosts, str):
            return isinstance(self.hosts, str) and self.matches(Target(other.hosts, other.port))
        first, last = other.hosts[0], other.hosts[-1]
        closed = closed_range(first)
        if closed and other.opens(first, other.port):
            return self.opens(first, other.port) and self.opens(last, other.port)
        if isinstance(self.hosts, str):
            return self.hosts == "*"
        return first in self.hosts and last in self.hosts

    def __str__(self) -> str:
        single = not isinstance(self.hosts, str) and self.hosts.num_addresses == 1
        return _join_port(str(self.hosts[0] if single else self.hosts), self.port)


EVERYTHING = (Rule("*"),)


def parse_rules(entries: Sequence[object], what: str = "egress rule") -> tuple[Rule, ...]:
    if isinstance(entries, str):
        raise InvalidError(f"give a list, such as [{entries[:_MAX_ENTRY]!r}], not text", code="invalid_rule")
    if not isinstance(entries, Sized):
        raise InvalidError(f"give a list of hosts, not {str(entries)[:40]}", code="invalid_rule")
    if len(entries) > MAX_RULES:
        message = f"{len(entries)} entries are more than the limit of {MAX_RULES}; use wildcards or ranges"
        raise LimitError(message, code="too_many_rules")
    if sum(len(each) for each in entries if isinstance(each, str) and not each.isascii()) > _MAX_UNICODE:
        message = f"the names that are not ASCII have over {_MAX_UNICODE:,} characters; give their xn-- forms"
        raise LimitError(message, code="too_many_rules")
    return tuple(dict.fromkeys(Rule.parse(entry, what) for entry in entries))


def rules_for(target: Target) -> tuple[Rule, ...]:
    """The rules for exactly the destination that a person has approved. Cloud metadata stays closed."""
    if target.address is None or target.address.is_link_local:
        return (Rule(target.host, target.port),) if target.address is None else ()
    address = Rule(ip_network(target.address), target.port)
    return (Rule(target.host, target.port), address) if target.host == HOST_ALIAS else (address,)


class RuleIndex:
    """An index of rules by what they could cover, so that comparing two lists is not quadratic."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._names: dict[tuple[str, int | None], Rule] = {}
        self._ranges: dict[tuple[int, int, int, int | None], Rule] = {}
        for rule in rules:
            if isinstance(rule.hosts, str):
                self._names[rule.hosts, rule.port] = rule
            else:
                hosts = rule.hosts
                spare = hosts.max_prefixlen - hosts.prefixlen
                self._ranges[hosts.version, spare, int(hosts.network_address) >> spare, rule.port] = rule
        self._spare_bits = sorted({spare for _, spare, _, _ in self._ranges})
        self._suffix_lengths = {len(name) - 1 for name, _ in self._names if name.startswith("*.")}

    def covers(self, other: Rule) -> bool:
        """Whether any of the rules covers `other`."""
        return any(
            rule.covers(other) for port in {None, other.port} for rule in self._near(other.hosts, port)
        )

    def _near(self, hosts: str | Range, port: int | None) -> Iterator[Rule]:
        names = ["*"]
        if isinstance(hosts, str):
            lengths = (each for each in self._suffix_lengths if each <= len(hosts) and hosts[-each] == ".")
            names += [hosts, *(f"*{hosts[-length:]}" for length in lengths)]
        else:
            first, version = int(hosts.network_address), hosts.version
            least = hosts.max_prefixlen - hosts.prefixlen
            around = ((version, spare, first >> spare, port) for spare in self._spare_bits if spare >= least)
            # What the narrowest range around it does not cover, no wider one does.
            yield from islice(filter(None, map(self._ranges.get, around)), 1)
        yield from filter(None, (self._names.get((name, port)) for name in names))


def beyond(rules: Iterable[Rule] | None, ceiling: Sequence[Rule] | None) -> list[str]:
    """The rules that allow something which the ceiling does not. None stands for the open internet."""
    limits = RuleIndex(EVERYTHING if ceiling is None else ceiling)
    return [str(rule) for rule in (EVERYTHING if rules is None else rules) if not limits.covers(rule)]


@dataclass(frozen=True)
class Policy:
    """A sandbox's egress policy. `rules=None` leaves the internet open, and an empty tuple allows nothing."""

    rules: tuple[Rule, ...] | None = None
    unlisted: Unlisted = "deny"
    denied: tuple[Range, ...] = ()  # closed as private ranges are: unless a rule names the address

    @property
    def effective(self) -> tuple[Rule, ...]:
        return EVERYTHING if self.rules is None else self.rules

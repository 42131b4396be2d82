"""Puts a secret's real value into a request's headers, and says what must not come back."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torpor.errors import TorporError
from torpor.network.messages import Headers, header, without
from torpor.network.redaction.patterns import SHORTEST, Pattern, patterns_for
from torpor.network.rules import Rule, Target

_SCHEME = re.compile(rb"[A-Za-z][A-Za-z0-9-]* ")


@dataclass(frozen=True)
class Credential:
    hosts: tuple[Rule, ...]
    header: bytes
    placeholder: bytes
    value: bytes = field(repr=False)
    basic_user: bytes | None = None
    plain_hosts: tuple[Rule, ...] = ()  # those that were written with http://
    failure: TorporError | None = None  # why there is no value
    verbatim: bool = False  # the value is the whole header
    secrets: tuple[bytes, ...] | None = field(
        default=None, repr=False
    )  # those in the value, if not all of it

    def is_for(self, target: Target) -> bool:
        return any(rule.matches(target) for rule in self.hosts)

    def fill(self, sent: bytes) -> bytes | None:
        """The header with the value in the placeholder's place, if that place is one where tokens go."""
        scheme, _, token = sent.rpartition(b" ")
        if token == self.placeholder and (not scheme or _SCHEME.fullmatch(scheme + b" ")):
            return self.standard() if not scheme or _SCHEME.match(self.value) else scheme + b" " + self.value
        if scheme.lower() == b"basic":
            try:
                login = base64.b64decode(token).split(b":", 1)
            except binascii.Error:
                return None
            if self.placeholder in login:
                return _basic(*(self.value if part == self.placeholder else part for part in login))
        return None

    def standard(self) -> bytes:
        if self.basic_user is not None:
            return _basic(self.basic_user, self.value)
        if self.header.lower() == b"authorization" and not (self.verbatim or _SCHEME.match(self.value)):
            return b"Bearer " + self.value
        return self.value

    def confidential(self) -> list[bytes]:
        """The value, and each other text that would give it away."""
        found = [self.value] if self.secrets is None else list(self.secrets)
        if self.secrets is None and (self.basic_user is not None or 0 < len(self.value) < SHORTEST):
            found.append(self.standard())
        for text in found[:]:
            if scheme := _SCHEME.match(text):
                found.append(token := text[scheme.end() :])
                if scheme[0].lower() == b"basic ":
                    if len(token) >= SHORTEST:
                        found.remove(text)
                    with contextlib.suppress(ValueError):
                        user, _, password = base64.b64decode(token).decode().partition(":")
                        found.append((password or user).encode())
        return list(dict.fromkeys(found))


def _basic(*login: bytes) -> bytes:
    return b"Basic " + base64.b64encode(b":".join(login))


def add(headers: Headers, credentials: Sequence[Credential]) -> Headers:
    """Set each credential's header. Of several for one header, the placeholder picks; else the first wins."""
    for each in credentials:
        if each.failure is not None:
            raise each.failure
    for name in dict.fromkeys(each.header.lower() for each in credentials):
        rivals = [each for each in credentials if each.header.lower() == name]
        sent = header(headers, name) or b""
        value = next(filter(None, (each.fill(sent) for each in rivals)), None) or rivals[0].standard()
        headers = [*without(headers, name), (rivals[0].header, value)]
    return headers


def patterns(credentials: Sequence[Credential]) -> list[Pattern]:
    """What must not come back in a reply."""
    return [
        pattern
        for each in credentials
        for text in each.confidential()
        for pattern in patterns_for(text, each.placeholder)
    ]

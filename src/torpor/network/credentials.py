"""Puts a secret's real value into a request's headers, and lists what to redact from the reply."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torpor.errors import TorporError
from torpor.network.messages import Headers, header, without
from torpor.network.redaction.patterns import SHORTEST, Pattern, patterns_for, word_pattern
from torpor.network.rules import Rule, Target

_SCHEME = re.compile(rb"[A-Za-z][A-Za-z0-9-]* ")
_UNUSUAL = re.compile(rb"(?=.*[A-Za-z])(?=.*[^A-Za-z]).{6}")  # not a plain word or number
_SHORTEST_IN_ERRORS = 4
_MAX_AROUND_SHORT = 256  # a short value is redacted together with the rest of its header


@dataclass(frozen=True)
class Credential:
    """One secret as the proxy uses it: which hosts get it, in which header, and its placeholder."""

    hosts: tuple[Rule, ...]
    header: bytes
    placeholder: bytes
    value: bytes = field(repr=False)
    basic_user: bytes | None = None
    plain_hosts: tuple[Rule, ...] = ()  # those that were written with http://
    failure: TorporError | None = None  # why there is no value
    verbatim: bool = False  # the value is the whole header
    secrets: tuple[bytes, ...] | None = field(default=None, repr=False)  # set if only these parts are secret

    def is_for(self, target: Target) -> bool:
        return any(rule.matches(target) for rule in self.hosts)

    def fill(self, sent: bytes) -> bytes | None:
        """The header that the guest sent, with the value in place of the placeholder.

        None unless the placeholder stands where a token goes.
        """
        if len(self.value) < SHORTEST and len(sent) > _MAX_AROUND_SHORT:
            return None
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
        """The header's value when the guest gave no usable placeholder."""
        if self.basic_user is not None:
            return _basic(self.basic_user, self.value)
        if self.header.lower() == b"authorization" and not (self.verbatim or _SCHEME.match(self.value)):
            return b"Bearer " + self.value
        return self.value

    def confidential(self) -> list[bytes]:
        """The value, and every derived text that would reveal it."""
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
        candidates = [each for each in credentials if each.header.lower() == name]
        sent = header(headers, name) or b""
        value = next(filter(None, (each.fill(sent) for each in candidates)), None) or candidates[0].standard()
        headers = [*without(headers, name), (candidates[0].header, value)]
    return headers


def patterns(credentials: Sequence[Credential], headers: Headers | None = None) -> list[Pattern]:
    """The patterns to redact from the reply to a request with the guest's `headers`."""
    found: list[Pattern] = []
    for each in credentials:
        texts = each.confidential()
        if len(each.value) < SHORTEST and (
            sent := each.fill(header(headers or [], each.header.lower()) or b"")
        ):
            texts += replace(each, value=sent, basic_user=None, verbatim=True).confidential()
        for text in dict.fromkeys(texts):
            found += patterns_for(text, each.placeholder)
            if len(text) < SHORTEST and (_UNUSUAL.match(text) or b" " in text):
                found.append(word_pattern(text, each.placeholder))
    return found


def patterns_in_errors(credentials: Sequence[Credential]) -> list[Pattern]:
    """The patterns to redact from error replies only.

    These are short values, which could be ordinary data in any other reply. A header rule's plain value, such
    as `true`, is ordinary even in an error, and is left out.
    """
    return [
        word_pattern(text, each.placeholder)
        for each in credentials
        for text in each.confidential()
        if _SHORTEST_IN_ERRORS <= len(text) < SHORTEST and (each.secrets or not each.verbatim)
    ]

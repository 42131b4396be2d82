"""Checks a secret, and seals its value under the operator key."""

from __future__ import annotations

import functools
import hmac
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from torpor.errors import DamagedError, InvalidError, LimitError
from torpor.guest import proxy_env
from torpor.network.credentials import Credential
from torpor.network.rules import Rule, RuleIndex, parse_rules
from torpor.records.secrets import SecretRecord

MAX_VALUE_BYTES = 16 * 1024
_FORMAT, _NONCE_BYTES = b"\x01", 12
_FRAMING = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "proxy-authorization")
_NEEDED = ("PATH", "HOME", *proxy_env.variables(""))
_CONTROL = re.compile("[\0-\x1f\x7f\ud800-\udfff]")


def _invalid(message: str) -> InvalidError:
    return InvalidError(message, code="invalid_secret")


def clean_value(value: str) -> bytes:
    """Validate a secret's value, and strip the byte order mark and line end that a file may have added."""
    value = value.lstrip("\ufeff").strip(" \t\r\n")
    if not value or _CONTROL.search(value):
        raise _invalid("a secret's value goes into a header, so it must be one line of text, and not empty")
    if len(value.encode()) > MAX_VALUE_BYTES:
        raise LimitError(
            f"a secret's value can be {MAX_VALUE_BYTES >> 10} KiB at most", code="secret_too_large"
        )
    return value.encode()


def clean_hosts(hosts: Sequence[str]) -> list[str]:
    """Validate and normalise a secret's hosts.

    An `http://` is kept: it allows sending the value in the clear.
    """
    if not parse_rules(hosts, "secret host"):
        raise _invalid("a secret needs at least one host to be sent to")
    cleaned = []
    for entry in hosts:
        rule = Rule.parse(entry)
        if rule.hosts == "*" or (not isinstance(rule.hosts, str) and not rule.hosts.prefixlen):
            raise _invalid(f"{entry!r} would let a sandbox send the secret to anybody; name its hosts")
        cleaned.append(
            f"http://{rule}" if entry.lstrip("\ufeff ").lower().startswith("http://") else str(rule)
        )
    return list(dict.fromkeys(cleaned))


def check_use(header: str, basic_user: str | None, env: str | None) -> None:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}", header) or header.lower() in _FRAMING:
        raise _invalid(f"{header[:80]!r} cannot carry a secret; name a header such as X-Api-Key")
    if basic_user is not None and (":" in basic_user or len(basic_user) > 256 or _CONTROL.search(basic_user)):
        raise _invalid("basic_user must be one line of up to 256 characters, with no colon")
    if env is not None and (not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", env) or env in _NEEDED):
        raise _invalid(f"{env[:80]!r} cannot hold the placeholder; name a variable such as GH_TOKEN")


class Sealer:
    def __init__(self, operator_key: bytes) -> None:
        self._operator_key = operator_key
        self._cipher = AESGCM(hmac.digest(operator_key, b"torpor secrets 1", "sha256"))

    def placeholder(self, project_id: str, name: str) -> str:
        """The text that a guest sees for a secret.

        It does not depend on the value, so it outlives any rotation.
        """
        digest = hmac.digest(self._operator_key, f"placeholder {project_id}/{name}".encode(), "sha256")
        return f"torpor_placeholder_{digest[:12].hex()}"

    def seal(self, record: SecretRecord, value: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return _FORMAT + nonce + self._cipher.encrypt(nonce, value, _binding(record))

    def open(self, record: SecretRecord, sealed: bytes) -> bytes:
        try:
            if sealed.startswith(_FORMAT):
                nonce, body = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
                return self._cipher.decrypt(nonce, body, _binding(record))
        except (InvalidTag, ValueError):
            pass
        raise DamagedError(
            f"secret {record.name!r} is damaged, or was stored under another operator key; set it again",
            code="secret_unreadable",
        )


def _binding(record: SecretRecord) -> bytes:
    """The associated data of a sealed value, so that editing the records cannot point it at other hosts."""
    return json.dumps([record.project_id, record.name, record.hosts, record.header]).encode()


@dataclass(frozen=True)
class ParsedHosts:
    rules: tuple[Rule, ...]
    plain: tuple[Rule, ...]  # those that were written with http://

    @functools.cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)


def hosts_of(record: SecretRecord) -> ParsedHosts:
    return _parse_hosts(tuple(record.hosts))


@functools.lru_cache(128)  # each of a guest's connections asks again
def _parse_hosts(hosts: tuple[str, ...]) -> ParsedHosts:
    rules = {host: Rule.parse(host.removeprefix("http://")) for host in hosts}
    plain = (rule for host, rule in rules.items() if host.startswith("http://"))
    return ParsedHosts(tuple(rules.values()), tuple(plain))


def credential(record: SecretRecord, value: bytes) -> Credential:
    hosts = hosts_of(record)
    return Credential(
        hosts.rules,
        record.header.encode(),
        record.placeholder.encode(),
        value,
        None if record.basic_user is None else record.basic_user.encode(),
        hosts.plain,
    )

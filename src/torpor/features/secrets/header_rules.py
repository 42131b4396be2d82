"""Headers that one sandbox's requests to a host are given on the way out. A value may quote secrets."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Mapping

from torpor.errors import ForbiddenError, InvalidError, LimitError, TorporError
from torpor.features.secrets import sealing
from torpor.network.credentials import Credential
from torpor.network.rules import Rule, parse_rules
from torpor.records.secrets import SecretRecord

Rules = dict[str, dict[str, str]]  # by host, and then by header

_QUOTE = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")
_FOR_TOKENS = re.compile("auth|token|key|secret|pass|cookie|session|credential|signature|jwt", re.IGNORECASE)
_LIKE_A_TOKEN = re.compile(r"[\w+=-]{20}")
_MAX_BYTES = 64 << 10
_MAX_HEADERS = 512


def _owner(project_id: str) -> SecretRecord:
    """The dummy record that sealed rules are bound to. No secret can have its name."""
    return SecretRecord(project_id, "header rules", [], "", None, None, "", 0)


def seal(sealer: sealing.Sealer, project_id: str, rules: Rules) -> str:
    if len(text := json.dumps(rules).encode()) > _MAX_BYTES:
        raise LimitError("the header rules are over 64 KiB", code="too_many_rules")
    # A request pays for each header that it is given, and for each secret that is looked up.
    if sum(len(headers) + len(quoted(headers)) for headers in rules.values()) > _MAX_HEADERS:
        message = f"the header rules have more than {_MAX_HEADERS} headers and quotes of secrets in all"
        raise LimitError(message, code="too_many_rules")
    for host, headers in rules.items():
        sealing.clean_hosts([host])
        for name, value in headers.items():
            sealing.check_use(name, None, None)
            sealing.clean_value(value)
            if "${e2b." in _QUOTE.sub("", value):
                raise InvalidError(f"the header {name} may quote only ${{e2b.secrets.NAME}}")
    return base64.b64encode(sealer.seal(_owner(project_id), text)).decode()


def unseal(sealer: sealing.Sealer, project_id: str, sealed: str) -> Rules:
    rules: Rules = json.loads(sealer.open(_owner(project_id), base64.b64decode(sealed)))
    return rules


def quoted(headers: Mapping[str, str]) -> list[str]:
    """The names of the secrets in these headers."""
    return [name for value in headers.values() for name in _QUOTE.findall(value)]


def refuse_other_host(secret: SecretRecord, host: str) -> None:
    """Refuse a host that is not among the secret's own, if it has any."""
    if secret.hosts and not sealing.hosts_of(secret).index.covers(Rule.parse(host)):
        raise ForbiddenError(f"the secret {secret.name} is for {', '.join(secret.hosts)}, not for {host}")


def credentials(rules: Rules, reveal: Callable[[str, str], str]) -> list[Credential]:
    """Turn header rules into credentials.

    `reveal` gives a secret's value for a host. If it raises, that spoils only this host's requests.
    """

    def one(host: str, header: str, template: str) -> Credential:
        value, failure, values = "", None, {}
        try:
            values = {name: reveal(name, host) for name in _QUOTE.findall(template)}
            value = _QUOTE.sub(lambda found: values[found[1]], template.strip())
        except TorporError as error:
            failure = error
        hosts = parse_rules([host])
        plain = hosts if host.lower().startswith("http://") and not _QUOTE.search(template) else ()
        # Other text, such as a version or a tenant's name, is ordinary in a reply and must stay as it is.
        is_token = not values and (_FOR_TOKENS.search(header) or _LIKE_A_TOKEN.search(template))
        secrets = None if is_token else tuple(each.encode() for each in values.values())
        return Credential(
            hosts, header.encode(), b"[hidden]", value.encode(), None, plain, failure, True, secrets
        )

    return [one(host, *pair) for host, headers in rules.items() for pair in headers.items()]

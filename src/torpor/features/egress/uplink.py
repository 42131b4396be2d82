"""What a host's sandboxes share for outbound traffic: settings, the dialer and the certificate authority."""

from __future__ import annotations

import os
from ipaddress import ip_address
from typing import Any

from torpor.errors import InvalidError
from torpor.guest import proxy_env
from torpor.network.addresses import Address
from torpor.network.authority import Authority
from torpor.network.dialer import Dialer
from torpor.network.host_proxy import HostProxy
from torpor.network.rules import Rule
from torpor.network.trust import Trust
from torpor.settings import Section

_HANDSHAKE_BYTES = 64 * 1024  # of certificates, beside the variables that the handshake also carries


class EgressSettings(Section):
    upstream_proxy: str | None = None  # a URL, or `none` to ignore the host's proxy variables
    mirrors: str | list[str] = ""  # further URLs that may resolve to private addresses
    static_hosts: str | list[str] = ""  # NAME=ADDRESS, looked at before the host's resolver


def _words(setting: str | list[str]) -> list[str]:
    return setting.replace(",", " ").split() if isinstance(setting, str) else setting


def _static_host(entry: str) -> tuple[Rule, Address]:
    name, _, address = entry.partition("=")
    try:
        return Rule.parse(name), ip_address(address.strip())
    except (InvalidError, ValueError):
        message = f"bad setting TORPOR_STATIC_HOSTS: {entry[:300]!r} is not NAME=ADDRESS"
        raise InvalidError(message, code="invalid_setting") from None


class Uplink:
    def __init__(self, settings: EgressSettings, operator_key: bytes) -> None:
        """Load the host's proxy settings and certificates. This blocks."""
        upstream = HostProxy.of_host(os.environ, settings.upstream_proxy, _words(settings.mirrors))
        trust = Trust.of_host(os.environ)
        self.dialer = Dialer(upstream, trust, [_static_host(each) for each in _words(settings.static_hosts)])
        self.authority = Authority(operator_key)
        partial = len(trust.private) > _HANDSHAKE_BYTES
        authorities = self.authority.certificate.decode() + ("" if partial else trust.private)
        self._trust = {"authorities": authorities, "partial": partial}

    def configure(self, config: dict[str, Any]) -> None:
        """Add the network's variables and certificates to a guest's config.

        An image's own choice of package index stands. Its proxy and certificate variables do not.
        """
        config["env"] = {
            **self.dialer.host_proxy.guest_env,
            **config["env"],
            **proxy_env.variables(config["id"]),
        }
        config["trust"] = self._trust

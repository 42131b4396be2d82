"""The certificate that a server makes for itself when it is given none."""

from __future__ import annotations

import contextlib
import functools
import hmac
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from torpor.network.authority import Authority
from torpor.network.rules import parse_host

_ADDRESS_SECONDS = 10  # a machine may get its address after the server has started


def authority_for(secret: bytes) -> Authority:
    """The authority for a server's own certificate.

    It differs from the one that guests trust, which issues for any name that a guest may reach.
    """
    return Authority(hmac.digest(secret, b"the server's own certificate", "sha256"))


def contexts(
    authority: Authority, listener: socket.socket, names: Iterable[str | None], domain: str | None = None
) -> Callable[[], ssl.SSLContext]:
    """A function that gives the server's current TLS context.

    Its certificate covers loopback, the machine's name, the addresses that `listener` answers at, `names` and
    `*.domain`.
    """
    bound = ip_address(listener.getsockname()[0].partition("%")[0])
    fixed = ["localhost", "127.0.0.1", "::1"]
    for name in (socket.gethostname(), *names):
        with contextlib.suppress(ValueError):
            fixed.append(parse_host(name or ""))
    if domain:
        fixed.append(f"*.{domain.strip().strip('*.').lower()}")

    def current() -> ssl.SSLContext:
        period = int(time.monotonic() // _ADDRESS_SECONDS)
        addresses = _own_addresses(period) if bound.is_unspecified else [str(bound)]
        return authority.context(*dict.fromkeys([*fixed, *addresses]))

    return current


def renewing_context(current: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """A context that takes the current certificate at each handshake."""
    context = current()
    context.sni_callback = lambda connection, *_: setattr(connection, "context", current())
    return context


@functools.lru_cache(maxsize=1)
def _own_addresses(_period: int) -> list[str]:
    found = re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/self/net/fib_trie").read_text())
    with contextlib.suppress(FileNotFoundError):
        lines = Path("/proc/self/net/if_inet6").read_text().splitlines()
        found += [str(each) for line in lines if not (each := IPv6Address(int(line[:32], 16))).is_link_local]
    return found

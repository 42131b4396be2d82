"""The addresses that are not the internet: closed ranges, the host itself and the daemon's own ports."""

from __future__ import annotations

import contextlib
import os
import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network

# Spelt out because `ipaddress.is_global` differs from one Python release to the next.
_CLOSED = tuple(
    ip_network(text)
    for text in (
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"),
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
        *("192.0.0.0/24", "192.0.2.0/24", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24"),
        *("224.0.0.0/4", "240.0.0.0/4"),
        "168.63.129.16/32",  # Azure's host agent, which sits at a public address
        *("::/8", "100::/64", "2001::/32", "2001:db8::/32", "2002::/16"),
        *("fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8"),
    )
)
_NAT64 = IPv6Network("64:ff9b::/96")
_LISTEN = "0A"


def closed_range(address: Address) -> Range | None:
    """The private or reserved range that holds the address, if any."""
    if address in _NAT64 and closed_range(IPv4Address(address.packed[-4:])) is None:
        return None  # how a host with only IPv6 reaches a public IPv4 address
    return next((closed for closed in _CLOSED if address in closed), None)


def family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def is_local(address: Address) -> bool:
    """Whether the address is one of this host's. It asks the kernel and sends nothing."""
    if address.is_loopback or address.is_unspecified:
        return True
    try:
        probe = socket.socket(family(address), socket.SOCK_DGRAM)
    except OSError:
        if address.version == 4:
            raise  # out of descriptors: not knowing must not read as "no"
        return False
    with probe:
        try:
            probe.bind((str(address), 0))
            probe.connect(probe.getsockname())  # with ip_nonlocal_bind, binding alone proves nothing
        except OSError:
            return False
    return True


def is_closed(address: Address) -> bool:
    """Whether the address is private, reserved or this host's own.

    The host's public address counts, since from inside it leads past the firewall to every local service.
    """
    return closed_range(address) is not None or is_local(address)


def daemon_listens_on(port: int) -> bool:
    """Whether this process listens on the port. It asks the kernel, so no list has to be kept. Blocks."""
    sockets = set()
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as rows:
            next(rows)
            for fields in map(str.split, rows):
                if fields[3] == _LISTEN and fields[1].endswith(f":{port:04X}"):
                    sockets.add(f"socket:[{fields[9]}]")
    for name in os.listdir("/proc/self/fd") if sockets else ():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}") in sockets:
                return True
    return False

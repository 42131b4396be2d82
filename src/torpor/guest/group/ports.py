"""The ports that this guest offers to the other members."""

from __future__ import annotations

import contextlib
import time

from .. import proxy_env
from ..agent import agent
from ..streams import CallError, Stream
from ..tunnel import dial, splice_or_reset
from .link import WINDOW

MAX_PORTS = 256
PEERS = "127.77."  # how the address of every other member begins
_PEERS_IN_PROC = "4D7F"
_LISTEN = "0A"
# A server may have bound its host name, or the address of its network link.
_OWN_ADDRESSES = ("127.0.0.1", "::1", "127.0.1.1", "169.254.77.2")


class _Latest:
    at = 0.0
    ports: list[int]


def listening(*, everywhere: bool = False) -> set[int]:
    """The ports on which programs listen. With `everywhere`, only those that do so on every address."""
    found = set()
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{name}") as lines:
            for row in map(str.split, lines):
                address, _, port = row[1].partition(":")
                if row[3] == _LISTEN and not address.endswith(_PEERS_IN_PROC):
                    found |= set() if everywhere and address.strip("0") else {int(port, 16)}
    return found


def _is_open(port: object) -> bool:
    """Whether members may reach this port. The proxy would lend them this sandbox's egress and secrets."""
    declared = agent.config["group"]["ports"]
    valid = type(port) is int and 0 < port < 65536 and port != proxy_env.PROXY_PORT
    return valid and (declared is None or port in declared)


def offered() -> list[int]:
    _Latest.at, _Latest.ports = time.monotonic(), sorted(filter(_is_open, listening()))[:MAX_PORTS]
    return _Latest.ports


def offered_lately(seconds: float) -> list[int]:
    """Like `offered`, but many members that ask share one look."""
    return _Latest.ports if time.monotonic() - _Latest.at < seconds else offered()


async def serve(stream: Stream) -> None:
    """Join a member's connection to a port of this guest."""
    port = stream.params.get("port")
    if not _is_open(port) or (connection := await dial(stream.params["port"], _OWN_ADDRESSES)) is None:
        raise CallError("port_closed", f"nothing listens on port {port} for the group", "UnavailableError")
    stream.widen(WINDOW)
    await splice_or_reset(stream, *connection)

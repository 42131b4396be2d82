"""Adapts the channel and a guest's sockets to the interfaces of the network layer."""

from __future__ import annotations

from torpor.channel import Stream
from torpor.core.guest import Guest
from torpor.errors import UnavailableError
from torpor.features.egress.uplink import Uplink
from torpor.network.gateway import Gateway
from torpor.network.outbound import Outbound
from torpor.network.proxy import serve_proxy


class _GuestNames:
    def __init__(self, guest: Guest) -> None:
        self._guest = guest

    async def address_of(self, name: str) -> object:
        return (await self._guest.channel.call("names.address", {"name": name})).get("address")

    async def name_of(self, address: str) -> object:
        return (await self._guest.channel.call("names.name", {"address": address})).get("name")


def open_gateway(uplink: Uplink, outbound: Outbound, guest: Guest) -> Gateway:
    sockets = guest.instance.gateway
    return Gateway(outbound, uplink.authority.context, _GuestNames(guest), sockets.tcp, sockets.dns)


async def serve_stream(uplink: Uplink, outbound: Outbound, stream: Stream) -> None:
    """Serve one connection to the guest's proxy port."""
    try:
        await serve_proxy(outbound, uplink.authority.context, stream)
    except OSError as error:
        raise UnavailableError(f"the connection broke: {error}", code="upstream_failed") from None


async def send_trust(uplink: Uplink, stream: Stream) -> None:
    await stream.send((uplink.dialer.trust.public + uplink.dialer.trust.private).encode())

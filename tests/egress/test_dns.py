"""The gateway's name server, on a loopback socket."""

import socket

import dns.asyncquery
import dns.message
import dns.rcode
import pytest
from egress.rig import TORPOR_CA

from torpor.guest.names import NameTable
from torpor.network.gateway import SYNTHETIC, Gateway
from torpor.network.rules import Policy


class Names:
    def __init__(self):
        self.table = NameTable()

    async def address_of(self, name):
        return self.table.address_of(name)


@pytest.fixture
async def ask(rig):
    async def ask(name, kind="A"):
        reply = await dns.asyncquery.udp(dns.message.make_query(name, kind), "127.0.0.1", 30, ask.port)
        return [item.address for rrset in reply.answer for item in rrset] or dns.rcode.to_text(reply.rcode())

    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        ask.port, ask.names = udp.getsockname()[1], Names()
        gateway = Gateway(rig.outbound, TORPOR_CA.context, ask.names, tcp, udp)
        yield ask
        await gateway.close()


async def test_an_allowed_name_maps_back_and_a_denied_one_is_never_looked_up(rig, ask):
    await rig.allow("*.a.test:443")
    (address,) = await ask("X.a.TEST.")
    assert ask.names.table.name_of(address) == "x.a.test"
    assert await ask("x.a.test", "AAAA") == await ask("x.a.test", "TXT") == "NOERROR"
    assert await ask("leak.b.test") == await ask("1.0.0.10.in-addr.arpa", "PTR") == "NXDOMAIN"
    assert await ask(r"leak\.x.a.test") == "NXDOMAIN"
    assert await ask("localhost") == ["127.0.0.1"]
    assert (rig.looked_up, rig.denied) == ([], ["leak.b.test"])


async def test_with_no_rules_a_name_that_does_not_exist_says_so(rig, ask):
    await rig.outbound.apply(Policy())
    assert len(await ask("api.test")) == 1
    assert await ask("absent.test") == "NXDOMAIN"
    assert rig.denied == []


async def test_nonsense_from_the_guest_does_not_stop_the_server(ask):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for junk in (b"", b"\0" * 12, b"\xff" * 2000, b"\0\0\0\0\0\1" + b"\0" * 6 + b"\xc0\x0c\0\1\0\1"):
            sender.sendto(junk, ("127.0.0.1", ask.port))
    assert len(await ask("api.test")) == 1
    ask.names.table.address_of = lambda name: {"not": "an address"}
    assert await ask("api.test") == "SERVFAIL"


def test_the_table_is_bounded_and_never_gives_two_names_one_address():
    table = NameTable(limit=2000)
    kept = table.address_of("kept.test")
    for number in range(6000):
        assert table.name_of(table.address_of(f"n{number}.test")) == f"n{number}.test"
        assert table.name_of(kept) == "kept.test"
    assert sum(table.name_of(str(address)) is not None for address in SYNTHETIC) == 2000
    assert NameTable().address_of("kept.test") == kept

"""Pulls from a registry, within the caller's egress ceiling.

A registry names further hosts, for tokens and for layers. So skopeo gets no network of its own, and the
daemon checks and dials each of its connections as it does a sandbox's. Proxy variables would not do alone,
since Go ignores them for loopback.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path

from torpor.core import principal
from torpor.core.host import Host
from torpor.errors import ForbiddenError, InvalidError, UnavailableError
from torpor.features.egress.feature import Egress
from torpor.images import registry
from torpor.images.mirrors import with_mirrors
from torpor.images.recipe import Login
from torpor.images.workshop import Log
from torpor.network import pipes
from torpor.network.addresses import is_closed
from torpor.network.dialer import Dialer, Route, ServerConnection
from torpor.network.flows import EgressHooks
from torpor.network.gateway import Acceptor, original_destination
from torpor.network.outbound import Outbound
from torpor.network.proxy import Certify, serve_direct, serve_proxy
from torpor.network.rules import Policy, Rule, Target, beyond, parse_rules
from torpor.runtime import netns
from torpor.toolchain import ensure_program

_PROXY = Target("127.255.255.254", 3128)  # inside the namespace


@dataclass(frozen=True)
class PullAccess:
    """What a caller's pulls may use. A cached pull serves only those who have the same."""

    rules: tuple[str, ...]
    owner: bool  # the host's owner has their own logins, and may use a private registry or mirror

    @classmethod
    def of_caller(cls, egress: Sequence[str] | None) -> PullAccess:
        """The access of the current caller.

        `egress` is the build's, once admitted. It narrows only the build's steps, but may open private
        addresses.
        """
        who = principal.current.get()
        ceiling = ["*"] if who is None or who.egress is None else who.egress
        opened = beyond(parse_rules(egress or []), parse_rules(ceiling))
        return cls(tuple(sorted({*ceiling, *opened})), who == principal.LOCAL)


class _Outbound(Outbound):
    """An `Outbound` that remembers its last refusal and its last failure, which skopeo may not pass on."""

    refusal = failure = ""

    def __init__(self, rules: Sequence[Rule], dialer: Dialer) -> None:
        super().__init__("pull", Policy(tuple(rules)), dialer, EgressHooks(denied=self._denied))

    def _denied(self, sandbox_id: str, target: Target, message: str) -> None:
        self.refusal = message

    async def open(self, route: Route) -> ServerConnection:
        try:
            return await super().open(route)
        except UnavailableError as error:
            self.failure = error.message
            raise


async def pull(
    host: Host, access: PullAccess, reference: str, login: Login | None, folder: Path, limit: int, log: Log
) -> None:
    _check_server(reference)
    uplink = host.use(Egress).uplink
    rules = [Rule.parse(each) for each in access.rules]
    if access.owner:
        for server in await asyncio.to_thread(with_mirrors, reference):
            rules += await _opening(uplink.dialer, server)
    outbound = _Outbound(rules, uplink.dialer)
    skopeo, *programs = [
        str(await asyncio.to_thread(ensure_program, host.cache, name)) for name in ("skopeo", "ip", "nft")
    ]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        wrapper = [sys.executable, "-IS", netns.__file__, str(theirs.fileno()), *programs]
        network = registry.Network(wrapper, theirs.fileno(), f"http://{_PROXY}")
        try:
            await pipes.first(
                registry.pull(skopeo, reference, login, access.owner, network, folder, limit, log),
                _serve(ours, outbound, uplink.authority.context),
            )
        except (ForbiddenError, UnavailableError) as error:
            if outbound.refusal:
                raise ForbiddenError(
                    f"cannot pull {reference}: {outbound.refusal}. A pull reaches what the key's ceiling "
                    "allows, and the private addresses that the build's egress names",
                    code="egress_denied",
                ) from None
            if error.code == "registry_unavailable" and outbound.failure not in error.message:
                raise UnavailableError(f"{error.message} ({outbound.failure})", code=error.code) from None
            raise


def _check_server(reference: str) -> None:
    try:
        Target.parse(reference.partition("/")[0], 443)
    except InvalidError as error:
        raise InvalidError(error.message, code="invalid_reference") from None


async def _opening(dialer: Dialer, server: str) -> list[Rule]:
    """The rules that open a private registry's machine, whose token service often has another port."""
    with contextlib.suppress(InvalidError, UnavailableError):
        found = await dialer.resolve(Target.parse(server, 443))
        if all(is_closed(address) and not address.is_link_local for address in found):
            return [Rule(ip_network(address)) for address in found]
    return []


async def _serve(link: socket.socket, outbound: Outbound, certify: Certify) -> None:
    """Carry the connections of the namespace at the other end of `link`, until cancelled."""

    async def carry(pipe: pipes.SocketPipe) -> None:
        address, port = original_destination(pipe.socket)
        if (target := Target(str(address), port)) == _PROXY:
            await serve_proxy(outbound, certify, pipe)
        else:
            await serve_direct(outbound, certify, pipe, target)

    await pipes.readable(link)
    if not (descriptors := socket.recv_fds(link, 1, 1)[1]):
        raise UnavailableError("the daemon has too many files open to pull", code="daemon_busy")
    with socket.socket(fileno=descriptors[0]) as listener:
        listener.set_inheritable(False)
        acceptor = Acceptor(carry, outbound.max_flows)
        try:
            await acceptor.run(listener)
        finally:
            await pipes.stop(*acceptor.connections)

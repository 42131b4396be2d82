"""One sandbox's egress: every decision on where it may connect, and on what is added to its requests."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from torpor.errors import ForbiddenError, InvalidError, TorporError, UnavailableError
from torpor.network import credentials
from torpor.network.addresses import Address, is_closed
from torpor.network.dialer import Dialer, Route, ServerConnection
from torpor.network.flows import EgressHooks, Flow
from torpor.network.host_proxy import DEBIAN
from torpor.network.http_client import HttpClient
from torpor.network.messages import Forward, Request, Response, header, without
from torpor.network.redaction import responses
from torpor.network.rules import Policy, Rule, Target, rules_for

_LOOKUPS_AT_ONCE = 8  # of the dialer's threads, which all sandboxes share


class Outbound:
    def __init__(
        self, sandbox_id: str, policy: Policy, dialer: Dialer, hooks: EgressHooks, max_flows: int = 512
    ) -> None:
        self.sandbox_id, self.policy, self.dialer, self.hooks = sandbox_id, policy, dialer, hooks
        self.max_flows = max_flows
        self.flows: set[Flow] = set()  # the guest's own connections
        self._all_flows: set[Flow] = set()  # and those that the daemon makes for it
        self._changes = 0
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def apply(self, policy: Policy | None = None) -> None:
        """Take a new policy, or notice that a grant has lapsed, and end the connections now forbidden."""
        self.policy = policy or self.policy
        self._changes += 1
        rules = await self._rules()
        for flow in list(self._all_flows):
            if (route := flow.route) is None:
                continue
            listed = _lists(rules, route.asked) or (flow.approved and self.policy.unlisted == "ask")
            own = rules_for(route.asked) if flow.approved else ()
            if not listed or not self._still_reachable((*rules, *own), route):
                self._deny(route.asked, "the egress rules have changed, and its connection was ended")
                flow.cut()

    def cut_all(self, why: str | None = None) -> None:
        for flow in list(self._all_flows):
            flow.cut_because = why
            flow.cut()

    @contextlib.asynccontextmanager
    async def flow(self, *, proxied: bool, by_guest: bool = True) -> AsyncIterator[Flow]:
        """Register one connection during the block. The block is cancelled if the rules come to forbid it."""
        if len(self._all_flows) >= self.max_flows:
            message = f"this sandbox has {self.max_flows} outbound connections open, which is the limit"
            raise UnavailableError(message, code="too_many_connections")
        scope = asyncio.timeout(None)
        flow = Flow(self.sandbox_id, proxied, cut=lambda: None if scope.expired() else scope.reschedule(0))
        observers = self.hooks.observers if by_guest else []
        try:
            async with scope:
                self._all_flows.add(flow)
                if by_guest:
                    self.flows.add(flow)
                for observer in observers:
                    observer.opened(flow)
                yield flow
        except TimeoutError:
            if not scope.expired():
                raise
            if flow.cut_because is not None:
                message = f"the connection to {flow.target} was ended: {flow.cut_because}"
                raise UnavailableError(message, code="upstream_failed", retryable=False) from None
            message = f"the connection to {flow.target} was ended: the egress rules no longer allow it"
            raise ForbiddenError(message, code="egress_withdrawn", sandbox_id=self.sandbox_id) from None
        finally:
            self._all_flows.discard(flow)
            self.flows.discard(flow)
            for observer in observers:
                observer.closed(flow)

    async def may_resolve(self, name: str) -> bool:
        """Whether to give the guest an address for the name. Only an allowed name is ever looked up."""
        if not (may := await self._may_resolve(name)):
            await self._failed()
        return may

    async def _may_resolve(self, name: str) -> bool:
        target = Target(name, None)
        if self.policy.rules is None:
            # The address is made up in any case. This lets a misspelt name fail as it would anywhere else.
            if name != DEBIAN.host and self.dialer.host_proxy.proxy_for(target, plain_http=False) is None:
                try:
                    await self._resolve(target)
                except UnavailableError as error:
                    return error.code != "upstream_unknown"
            return True
        if self.policy.unlisted == "ask" or _lists(await self._rules(), target):
            return True
        self._deny(target, "no egress rule allows it")
        return False

    async def route(
        self, flow: Flow, target: Target, *, plain_http: bool = False, mirror: Target | None = None
    ) -> Route:
        """Find a route to the target: check its name, resolve it, then check its addresses."""
        approved = flow.approved and flow.target == target
        flow.route, server = None, mirror or target
        while True:
            changes = self._changes
            rules = await self._rules()
            listed = _lists(rules, target)
            if not listed and not (approved and self.policy.unlisted == "ask"):
                await self._ask(target)
                approved = True
                continue
            proxy = self.dialer.host_proxy.proxy_for(server, plain_http=plain_http)
            try:
                found = await self._resolve(server)
            except UnavailableError:
                if proxy is None:
                    raise
                found = ()  # behind a proxy, a host often cannot resolve outside names at all
            if changes == self._changes:
                break
        rules = rules if listed else (*rules, *rules_for(target))
        addresses = found if mirror else self._reachable(rules, target, found)
        # A proxy looks the name up again and may pick any of its addresses.
        if addresses != found and (proxy or not addresses):
            closed = next(address for address in found if address not in addresses)
            why = (
                f"{closed} is a private or local address, which is closed unless a rule names it or its range"
            )
            raise self._deny(target, why if is_closed(closed) else f"{closed} is in a denied range")
        if addresses and all(address.is_loopback for address in addresses):
            proxy = None
        flow.route, flow.approved = Route(server, addresses, proxy, target), not listed
        return flow.route

    async def connect(self, flow: Flow, target: Target) -> ServerConnection:
        try:
            return await self.open(await self.route(flow, target))
        except TorporError:
            await self._failed()
            raise

    async def _failed(self) -> None:
        for observer in self.hooks.observers:
            await observer.failed(self.sandbox_id)

    async def open(self, route: Route) -> ServerConnection:
        try:
            return await self.dialer.open(route)
        except ForbiddenError as error:
            self.hooks.denied(self.sandbox_id, route.target, error.message)
            raise

    async def check_claim(self, route: Route, name: str) -> None:
        """Check the name given inside a connection, as SNI or Host. One address often serves many hosts."""
        claimed = Target(Target.parse(name, route.target.port).host, route.target.port)
        if claimed.host == route.target.host or route.target.address is not None:
            return
        rules = await self._rules()
        if not _lists(rules, claimed) or self._reachable(rules, claimed, route.addresses) != route.addresses:
            raise self._deny(claimed, f"it was asked for on a connection to {route.target}")

    async def intercepts(self, target: Target) -> bool:
        return any(wants(self.sandbox_id, target) for wants in self.hooks.intercepts) or any(
            each.is_for(target) for each in await self.hooks.credentials(self.sandbox_id)
        )

    async def sending_unwrapped(self, flow: Flow) -> None:
        for observer in self.hooks.observers:
            await observer.sending_unwrapped(flow)
        flow.unwrapped = True

    async def exchange(self, flow: Flow, client: HttpClient, request: Request) -> Response:
        """Send one request through the wrappers.

        Wrappers see a request before its secrets are added, and may answer it with no server.
        """

        async def send(request: Request) -> Response:
            asked, request = request.target, await self._mirrored(request)
            mirror = request.target if request.target != asked else None
            try:
                route = await self.route(flow, asked, plain_http=request.scheme == "http", mirror=mirror)
                if not wrapped:
                    await self.sending_unwrapped(flow)
                return await self._forward(client, route, request)
            except TorporError:
                if request.origin != "sdk":
                    await self._failed()
                raise

        forward: Forward = send
        flow.unwrapped = False
        wrapped = self.hooks.wrappers and (request.origin != "proxy" or await self.intercepts(request.target))
        if wrapped:
            for wrapper in reversed(self.hooks.wrappers):
                forward = functools.partial(
                    lambda wrap, rest, each: wrap(self.sandbox_id, each, rest), wrapper, forward
                )
        return await forward(request)

    @contextlib.asynccontextmanager
    async def request(self, request: Request) -> AsyncIterator[Response]:
        """Make a request as the guest would, though the guest need not be running."""
        async with self.flow(proxied=True, by_guest=False) as flow:
            client = HttpClient(self.dialer)
            try:
                yield await self.exchange(flow, client, request)
            finally:
                await client.close()

    async def _mirrored(self, request: Request) -> Request:
        """Redirect a request for Debian's archive to the host's mirror.

        That is safe, as packages are signed.
        """
        if request.target != DEBIAN or request.method not in ("GET", "HEAD"):
            return request
        found = await asyncio.to_thread(self.dialer.host_proxy.debian_file, request.path.decode("latin-1"))
        if found is None:
            return request
        headers = [(b"Host", found.authority.encode()), *without(request.headers, b"host")]
        path = found.path.encode("latin-1")
        return replace(request, scheme=found.scheme, target=found.target, path=path, headers=headers)

    async def _forward(self, client: HttpClient, route: Route, request: Request) -> Response:
        target = route.target
        host = (header(request.headers, b"host") or b"").decode("latin-1")
        secrets = [each for each in await self.hooks.credentials(self.sandbox_id) if each.is_for(target)]
        # Redact even the secrets that this request will not carry: the server may echo an earlier request.
        patterns = credentials.patterns(secrets, request.headers)
        in_errors = credentials.patterns_in_errors(secrets)
        if request.scheme == "http" and (route.proxy or not all(map(is_closed, route.addresses))):
            # Otherwise a guest could have a secret sent across the internet in the clear, by asking for http.
            secrets = [each for each in secrets if any(rule.matches(target) for rule in each.plain_hosts)]
        if not secrets:
            await self.check_claim(route, host)
        elif Target.parse(host, target.port).host != target.host:
            message = f"a request to {target} carries a secret, so its Host header must name that host"
            raise InvalidError(message, code="misdirected_request")
        elif request.method.upper() in ("TRACE", "TRACK"):
            raise self._deny(target, f"{request.method} would send its secret back")
        headers = responses.asking_for_readable(request.headers) if patterns or in_errors else request.headers
        try:
            response = await client.send(route, replace(request, headers=credentials.add(headers, secrets)))
        except ForbiddenError as error:
            self.hooks.denied(self.sandbox_id, target, error.message)
            raise
        return await responses.redact(response, request.method, patterns, in_errors)

    async def _rules(self) -> Sequence[Rule]:
        granted = [rule for grants in self.hooks.grants for rule in await grants(self.sandbox_id)]
        return (*self.policy.effective, *granted)

    async def _resolve(self, target: Target) -> tuple[Address, ...]:
        async with self._lookups:
            return await self.dialer.resolve(target)

    async def _ask(self, target: Target) -> None:
        if self.policy.unlisted != "ask" or self.hooks.decide is None:
            raise self._deny(target, "no egress rule allows it")
        if not await self.hooks.decide(self.sandbox_id, target):
            raise self._deny(target, "no egress rule allows it, and it was not approved")

    def _still_reachable(self, rules: Sequence[Rule], route: Route) -> bool:
        mirrored = route.target != route.asked
        return mirrored or self._reachable(rules, route.target, route.addresses) == route.addresses

    def _reachable(
        self, rules: Sequence[Rule], target: Target, found: Sequence[Address]
    ) -> tuple[Address, ...]:
        mirror = target in self.dialer.host_proxy.mirrors
        return tuple(
            address
            for address in found
            if (
                mirror and (target.address or not address.is_link_local)
            )  # DNS must not lead to cloud metadata
            or any(rule.opens(address, target.port) for rule in rules)
            or not (is_closed(address) or any(address in each for each in self.policy.denied))
        )

    def _deny(self, target: Target, why: str) -> ForbiddenError:
        message = f"{target} is refused: {why}"
        self.hooks.denied(self.sandbox_id, target, message)
        return ForbiddenError(message, code="egress_denied", sandbox_id=self.sandbox_id)


def _lists(rules: Sequence[Rule], target: Target) -> bool:
    return any(rule.matches(target) for rule in rules)

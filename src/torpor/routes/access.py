"""Authentication and roles. Every route takes one of the `Call` types, which says who may call it."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Header, Security
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase
from starlette.requests import HTTPConnection, Request

from torpor import wire
from torpor.core import permissions, principal
from torpor.core.host import Host
from torpor.core.idempotency import Receipt
from torpor.core.principal import Principal, Role
from torpor.errors import ForbiddenError
from torpor.features.auth.keys import Keys
from torpor.records.sandboxes import SandboxRecord

T = TypeVar("T")

LOCAL = "torpor.local"  # in the scope of a request that came over the owner's Unix socket
_SUBPROTOCOL = "bearer."


@dataclass(frozen=True)
class Call:
    host: Host
    who: Principal
    connection: HTTPConnection
    key: str | None  # the idempotency key

    @property
    def project_id(self) -> str:
        return self.who.project_id

    async def sandbox(self, reference: str) -> SandboxRecord:
        """Find a sandbox by id or name. An agent key is refused one that is beyond its ceiling."""
        return await self.host.find(self.project_id, reference)

    async def require_usable(self, made: SandboxRecord) -> None:
        """Check that the caller may use a sandbox. A repeated idempotency key may return another key's."""
        await permissions.require_usable(self.host.records, made)

    async def once(self, kind: type[T], work: Callable[[Receipt[T]], Awaitable[T]]) -> T:
        """Do the work once for this call's idempotency key.

        The answer is stored, so it must hold no secret.
        """
        scope = self.connection.scope
        body = await self.connection.body() if isinstance(self.connection, Request) else b""
        request = (
            repr((scope.get("method"), scope["path"], scope["query_string"], self.who.role)).encode() + body
        )
        # Keyed, because a body may hold a secret that is short enough to guess.
        fingerprint = hmac.digest(self.host.operator_key, request, "sha256").hex()
        return await self.host.receipts.once(self.project_id, self.key, fingerprint, kind, work)


class _ApiKey(SecurityBase):
    """Gives the key of a request or a WebSocket, and puts each route's roles in the OpenAPI document."""

    model = HTTPBearer(description="An API key. Each route lists the roles that may call it.")
    scheme_name = "key"

    async def __call__(self, connection: HTTPConnection) -> str | None:
        return _key_of(connection)


def _key_of(connection: HTTPConnection) -> str | None:
    if connection.scope["type"] == "websocket":  # a browser can set no other header on one
        for offered in connection.scope.get("subprotocols", ()):
            if offered.startswith(_SUBPROTOCOL):
                return str(offered.removeprefix(_SUBPROTOCOL))
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else connection.headers.get("x-api-key")


async def authenticate(host: Host, connection: HTTPConnection) -> Principal:
    if (key := _key_of(connection)) is None and connection.scope.get(LOCAL):
        who = principal.LOCAL
    else:
        who = await host.use(Keys).identify(key)
    if who.role is Role.ADMIN and (name := connection.headers.get(wire.AS_AGENT)):
        # An admin may hand its reach to a model, which then has no more than a plain agent key gives.
        return Principal(who.project_id, Role.AGENT, f"{who.name} as {name[:32]}", who.key_id)
    return who


def _allowed_to(*roles: Role, project_id: str | None = None) -> Any:
    async def call(
        connection: HTTPConnection,
        _: object = Security(_ApiKey(), scopes=[role.value for role in roles]),
        idempotency_key: Annotated[
            str | None,
            Header(
                min_length=1,
                max_length=1024,
                description="Makes a retry safe: a repeated key gets the first result.",
            ),
        ] = None,
    ) -> Call:
        host: Host = connection.app.state.host
        who = await authenticate(host, connection)
        principal.current.set(who)
        if who.role not in roles:
            raise ForbiddenError(
                f"a key with the role {who.role} may not do this; it takes {' or '.join(roles)}"
            )
        if project_id not in (None, who.project_id):
            raise ForbiddenError(f"this concerns the whole host; it takes a key of the project {project_id}")
        return Call(host, who, connection, idempotency_key)

    return Depends(call)


Read = Annotated[Call, _allowed_to(*Role)]  # changes nothing and wakes nothing
Run = Annotated[Call, _allowed_to(Role.ADMIN, Role.AGENT)]
Decide = Annotated[Call, _allowed_to(Role.ADMIN, Role.REVIEWER)]
Admin = Annotated[Call, _allowed_to(Role.ADMIN)]
Operator = Annotated[
    Call, _allowed_to(Role.ADMIN, project_id=principal.DEFAULT_PROJECT)
]  # for the whole host

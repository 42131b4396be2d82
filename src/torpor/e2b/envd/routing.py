"""Finds the sandbox that a request is for, checks its token, and picks the service."""

from __future__ import annotations

import contextlib

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from torpor.core import moves, permissions
from torpor.core.host import Host
from torpor.core.lifecycle import calls
from torpor.core.moves import Move
from torpor.core.slots import not_found
from torpor.e2b import errors, tokens, views
from torpor.e2b.addressing import ENVD_PORT, INTERPRETER_PORT, Address
from torpor.e2b.envd import commands, filesystem, interpreter, ports, rpc, transfers, watching
from torpor.e2b.envd.context import RequestContext
from torpor.e2b.state import E2bState
from torpor.errors import ForbiddenError, InvalidError
from torpor.records import sandboxes
from torpor.records.sandboxes import SandboxRecord

_RPC = {f"/process.Process/{name}": method for name, method in commands.METHODS.items()} | {
    f"/filesystem.Filesystem/{name}": method
    for name, method in (filesystem.METHODS | watching.METHODS).items()
}


async def _health(context: RequestContext) -> Response:
    await calls.channel(context.host, context.record.id, "traffic")
    return Response(status_code=204)


_ROUTES: dict[tuple[int, str, str], rpc.Handler] = {
    (ENVD_PORT, "GET", "/health"): _health,
    (ENVD_PORT, "GET", "/files"): transfers.download,
    (ENVD_PORT, "POST", "/files"): transfers.upload,
    (INTERPRETER_PORT, "GET", "/health"): _health,
    (INTERPRETER_PORT, "POST", "/execute"): interpreter.execute,
    **{(ENVD_PORT, "POST", path): method for path, method in _RPC.items()},
}


class SandboxRouter:
    def __init__(self, host: Host, e2b_state: E2bState) -> None:
        self._host, self._e2b_state = host, e2b_state

    async def serve(self, address: Address | None, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request. One with no address is a signed URL."""
        began = False

        async def sending(message: Message) -> None:
            nonlocal began
            began = True
            await send(message)

        try:
            with contextlib.suppress(ClientDisconnect):
                await self._answer(address, scope, receive, sending)
        except Exception as error:
            if began:
                raise
            if address and address.port == ENVD_PORT and scope["path"] in _RPC:
                response = rpc.failure(error, HTTPConnection(scope).headers.get("content-type", ""))
            else:
                response = errors.for_sandbox(error)
            await errors.with_retry_after(response, error)(scope, receive, send)

    async def _answer(self, address: Address | None, scope: Scope, receive: Receive, send: Send) -> None:
        port = ENVD_PORT if address is None else address.port
        if not 0 < port < 65536:
            raise InvalidError("the sandbox's port must be a number from 1 to 65535")
        if address is not None and port not in (ENVD_PORT, INTERPRETER_PORT):
            record = await self._admit_traffic(address.sandbox_id, HTTPConnection(scope))
            mask = views.settings_of(record).mask_host
            return await ports.forward(self._host, record.id, port, mask, scope, receive, send)
        if scope["type"] != "http":
            raise errors.unsupported("a WebSocket on this port", "choose another port")
        request, path = Request(scope, receive), scope["path"]
        handler = _ROUTES.get((port, request.method, path))
        if address and port == INTERPRETER_PORT and path.split("/")[:2] == ["", "contexts"]:
            handler = interpreter.contexts
        if handler is None:
            raise errors.unsupported("this route of a sandbox's own services", "see docs/e2b.md")
        record = await self._admit(address and address.sandbox_id, request, handler)
        await (await handler(RequestContext(self._host, self._e2b_state, record, request)))(
            scope, receive, send
        )

    async def _find(self, sandbox_id: str) -> SandboxRecord:
        if current := self._host.slots.current_record(sandbox_id):
            return current
        if sandbox_id.isalnum() and (
            found := await self._host.records.read(lambda c: sandboxes.get(c, sandbox_id))
        ):
            return found
        raise not_found(sandbox_id)

    async def _admit(self, sandbox_id: str | None, request: Request, handler: rpc.Handler) -> SandboxRecord:
        token = request.headers.get("x-access-token")
        if sandbox_id is None or (token is None and request.scope["path"] == "/files"):
            operation = "read" if request.method == "GET" else "write"
            sandbox_id, token = await tokens.signer(self._host, sandbox_id, operation, request.query_params)
        record = await self._find(sandbox_id)
        if token is None and handler is interpreter.contexts:  # there the SDKs send only the traffic token
            await tokens.contexts_bearer(self._host, record.id, request.headers.get(ports.TRAFFIC_TOKEN, ""))
        else:
            await tokens.bearer(self._host, record.id, token)
        await permissions.require_usable(self._host.records, record)
        moves.require(record, Move.USE)
        return record

    async def _admit_traffic(self, sandbox_id: str, connection: HTTPConnection) -> SandboxRecord:
        record, offered = await self._find(sandbox_id), connection.headers.get(ports.TRAFFIC_TOKEN, "")
        if not views.settings_of(record).public and not tokens.opens_ports(self._host, record.id, offered):
            raise ForbiddenError(f"this sandbox's ports are private; send its token as {ports.TRAFFIC_TOKEN}")
        moves.require(record, Move.USE)
        return record

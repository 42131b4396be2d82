"""Opening a sandbox's ports to clients."""

from __future__ import annotations

from typing import Annotated

from fastapi import Path
from pydantic import AfterValidator, BaseModel, Field

from torpor.bounds import Word
from torpor.core.lifecycle import calls
from torpor.core.principal import Role
from torpor.errors import InvalidError, UnavailableError
from torpor.features.listeners.feature import Listeners
from torpor.records.listeners import ListenerRecord
from torpor.records.spec import Seconds
from torpor.routes.access import LOCAL, Call, Read, Run
from torpor.routes.common import Body, make_router

router = make_router("listeners")


def check_port(port: int) -> int:
    if not 0 < port < 65536:
        raise InvalidError(f"{port} is not a port; use a number from 1 to 65535", code="invalid_port")
    return port


PortNumber = Annotated[int, AfterValidator(check_port)]


class OpenListener(Body):
    port: Annotated[PortNumber, Field(strict=True)]
    public: bool = Field(default=False, description="HTTP needs no token; raw TCP binds to every address.")
    tcp: bool = False
    host_header: Word | None = None
    host_port: Annotated[PortNumber, Field(strict=True)] | None = Field(
        default=None, description="For raw TCP, and the host's owner alone."
    )


class NewLink(Body):
    expires_in: Seconds = 3600


class ListenerView(BaseModel):
    id: str
    sandbox_id: str
    port: int
    public: bool
    tcp: bool
    host_header: str | None
    url: str
    token: str | None
    created_at: float


class LinkView(BaseModel):
    url: str
    expires_at: float


class PortView(BaseModel):
    listening: bool


def _view(call: Call, listener: ListenerRecord) -> ListenerView:
    listeners = call.host.use(Listeners)
    reached_at = None if call.connection.scope.get(LOCAL) else call.connection.url.hostname
    # A token wakes and drives the guest, which a reviewer may not do.
    hidden = listener.tcp or listener.public or call.who.role is Role.REVIEWER
    shown = {
        "url": listeners.url(listener, reached_at),
        "token": None if hidden else listeners.token(listener),
    }
    return ListenerView.model_validate(vars(listener) | shown)


@router.post("/sandboxes/{sandbox}/listeners")
async def open_listener(call: Run, sandbox: str, body: OpenListener) -> ListenerView:
    """Open a port to clients.

    If it is open already, this sets the options and keeps the URL and the token.
    """
    found, listeners = await call.sandbox(sandbox), call.host.use(Listeners)
    return _view(call, await call.once(ListenerRecord, lambda _: listeners.open(found, **vars(body))))


@router.get("/sandboxes/{sandbox}/listeners")
async def list_listeners(call: Read, sandbox: str) -> list[ListenerView]:
    """List the sandbox's open ports."""
    return [_view(call, each) for each in call.host.use(Listeners).of((await call.sandbox(sandbox)).id)]


@router.delete("/sandboxes/{sandbox}/listeners/{listener}", status_code=204)
async def close_listener(call: Run, sandbox: str, listener: str) -> None:
    """Close a port and end its connections. Its token and its links never work again."""
    await call.host.use(Listeners).remove((await call.sandbox(sandbox)).id, listener)


@router.post("/sandboxes/{sandbox}/listeners/{listener}/links")
async def make_link(call: Run, sandbox: str, listener: str, body: NewLink | None = None) -> LinkView:
    """Make a URL that opens the listener without its token until it expires."""
    listeners = call.host.use(Listeners)
    found = listeners.get((await call.sandbox(sandbox)).id, listener)
    expires_at = call.host.clock.now() + (body or NewLink()).expires_in
    return LinkView(url=listeners.link(found, expires_at), expires_at=expires_at)


@router.get("/sandboxes/{sandbox}/ports/{port}")
async def probe_port(call: Run, sandbox: str, port: Annotated[PortNumber, Path()]) -> PortView:
    """Check whether a program in the sandbox accepts connections on the port. This wakes the sandbox."""
    try:
        (await calls.connect(call.host, (await call.sandbox(sandbox)).id, port, "call")).reset()
    except UnavailableError as error:
        if error.code != "port_closed":
            raise
        return PortView(listening=False)
    return PortView(listening=True)

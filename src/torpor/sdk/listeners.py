"""Opening a sandbox's ports to clients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.client import Client
from torpor.sdk.values import Duration, seconds


class BaseListener(Handle):
    """The fields of a listener."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        """The listener's id."""
        self.sandbox_id: str = body["sandbox_id"]
        """The sandbox that it leads to."""
        self.port: int = body["port"]
        """The port inside the sandbox."""
        self.public: bool = body["public"]
        """Whether HTTP needs no token, or raw TCP is bound to every address of the host."""
        self.tcp: bool = body["tcp"]
        """Whether it carries raw TCP instead of HTTP."""
        self.host_header: str | None = body["host_header"]
        """The Host header that the sandbox's server gets in place of the client's, if any."""
        self.url: str = body["url"]
        """The address at which clients reach the port."""
        self.token: str | None = body["token"]
        """The bearer token that a private HTTP listener needs."""
        self._path = f"/sandboxes/{self.sandbox_id}/listeners/{self.id}"

    def __repr__(self) -> str:
        return f"<Listener {self.url} to port {self.port} of {self.sandbox_id}>"

    @property
    def headers(self) -> dict[str, str]:
        """The headers with which a request passes the token check."""
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


class AsyncListener(BaseListener):
    """A port of a sandbox that clients can reach at `url`."""

    async def link(self, expires_in: Duration = 3600, *, idempotency_key: str | None = None) -> str:
        """Make a URL that needs no token until it expires. In a browser it signs in for the whole site."""
        body = {"expires_in": seconds(expires_in)}
        return str((await self._client.json("POST", f"{self._path}/links", body, key=idempotency_key))["url"])

    async def close(self, *, idempotency_key: str | None = None) -> None:
        """Close the port and end its connections. Its token and its links never work again."""
        await self._client.json("DELETE", self._path, key=idempotency_key)


class ListenerCalls(SandboxHandle):
    async def listener(
        self,
        port: int,
        public: bool = False,
        tcp: bool = False,
        host_header: str | None = None,
        *,
        host_port: int | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncListener:
        """Open a port for HTTP and WebSocket, or with `tcp` for raw TCP. Traffic wakes a sleeping sandbox.

        For a port that is open already, this sets the options and keeps the URL and the token. The
        host's owner can choose a raw port's `host_port`.
        """
        body = {"port": port, "public": public, "tcp": tcp, "host_header": host_header}
        body |= {} if host_port is None else {"host_port": host_port}
        opened = await self._client.json("POST", f"{self._path}/listeners", body, key=idempotency_key)
        return AsyncListener(self._client, opened)

    async def listeners(self) -> list[AsyncListener]:
        """List its open ports."""
        found = await self._client.json("GET", f"{self._path}/listeners")
        return [AsyncListener(self._client, each) for each in found]

"""Opening a sandbox's ports to clients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call
from torpor.sdk.values import Duration, seconds

if TYPE_CHECKING:
    from torpor.sdk.client import Client


class Listener(Handle[M]):
    """A port of a sandbox that clients can reach at `url`."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        self.sandbox_id: str = body["sandbox_id"]
        self.port: int = body["port"]  # in the guest
        self.public: bool = body["public"]
        self.tcp: bool = body["tcp"]
        self.host_header: str | None = body["host_header"]
        self.url: str = body["url"]
        self.token: str | None = body["token"]
        self._path = f"/sandboxes/{self.sandbox_id}/listeners/{self.id}"

    def __repr__(self) -> str:
        return f"<Listener {self.url} to port {self.port} of {self.sandbox_id}>"

    @property
    def headers(self) -> dict[str, str]:
        """What a request needs in order to pass."""
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @call
    async def link(self, expires_in: Duration = 3600, *, idempotency_key: str | None = None) -> str:
        """A URL that needs no token until it expires. In a browser it signs in for the whole site."""
        body = {"expires_in": seconds(expires_in)}
        return str((await self._client.json("POST", f"{self._path}/links", body, key=idempotency_key))["url"])

    @call
    async def close(self, *, idempotency_key: str | None = None) -> None:
        """End its connections. Its token and its links never work again."""
        await self._client.json("DELETE", self._path, key=idempotency_key)


class Listening(SandboxHandle[M]):
    @call
    async def listener(
        self,
        port: int,
        public: bool = False,
        tcp: bool = False,
        host_header: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Listener[M]:
        """Open a port for HTTP and WebSocket, or with `tcp` for raw TCP. Traffic wakes a sleeping sandbox.

        For a port that is open already, this sets the options and keeps the URL and the token.
        """
        body = {"port": port, "public": public, "tcp": tcp, "host_header": host_header}
        opened = await self._client.json("POST", f"{self._path}/listeners", body, key=idempotency_key)
        return Listener(self._client, opened)

    @call
    async def listeners(self) -> list[Listener[M]]:
        found = await self._client.json("GET", f"{self._path}/listeners")
        return [Listener(self._client, each) for each in found]

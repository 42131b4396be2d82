"""Named folders that outlive sandboxes."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torpor.sdk.modes import Async, Handle, M, Sync, call, class_call
from torpor.sdk.values import UNSET, Unset, given, segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client

V = TypeVar("V")  # the class itself


class BaseVolume(Handle[M], Generic[M, V]):
    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        self.name: str = body["name"]
        self.host: str = body["host"]
        self.created_at: float = body["created_at"]
        self.size_mb: int | None = body.get("size_mb")  # None for an old one that has no limit
        self.writer: str | None = body["writer"]  # sandbox ids, as they were when this handle was made
        self.readers: builtins.list[str] = body["readers"]
        self.by_agent: bool = body.get("by_agent", False)  # if not, an agent key can only read it
        self._own = {"id": self.id}  # so that no call reaches a later volume of the same name
        self._path = f"/volumes/{segment(self.name)}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @class_call
    async def create(
        cls: Any,
        name: str,
        *,
        size_mb: int | Unset = UNSET,
        if_exists: str = "error",
        idempotency_key: str | None = None,
    ) -> V:
        """An empty volume, by default of 10,240 MiB.

        With `if_exists="get"`, one that already has the name is returned as it is.
        """
        client, body = cls._connect(), given(name=name, size_mb=size_mb, if_exists=if_exists)
        made: V = cls(client, await client.json("POST", "/volumes", body, key=idempotency_key))
        return made

    @class_call
    async def get(cls: Any, name: str) -> V:
        client = cls._connect()
        found: V = cls(client, await client.json("GET", f"/volumes/{segment(name)}"))
        return found

    @class_call
    async def list(cls: Any) -> builtins.list[V]:
        client = cls._connect()
        return [cls(client, body) for body in await client.json("GET", "/volumes")]

    @call
    async def update(self, *, size_mb: int, idempotency_key: str | None = None) -> None:
        """Change its size, also while it is mounted."""
        body = await self._client.json(
            "PATCH", self._path, {"size_mb": size_mb}, params=self._own, key=idempotency_key
        )
        self.size_mb = body["size_mb"]

    @call
    async def used_bytes(self) -> int:
        """How much of its size is taken now."""
        return int((await self._client.json("GET", f"{self._path}/usage", params=self._own))["used_bytes"])

    @call
    async def delete(self, *, idempotency_key: str | None = None) -> None:
        """Remove it and its files for good. No sandbox but a terminated one may have it."""
        await self._client.json("DELETE", self._path, params=self._own, key=idempotency_key)


class Volume(BaseVolume[Sync, "Volume"]):
    """Mount one with `Sandbox.create(volumes={"/data": "name"})`, or read-only with `"name:ro"`."""

    _blocking = True


class AsyncVolume(BaseVolume[Async, "AsyncVolume"]):
    """`Volume` for asyncio."""

    _blocking = False

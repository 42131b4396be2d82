"""Checkpoints, and going back to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Handle, M, call
from torpor.sdk.values import SandboxInfo, segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client


class Checkpoint(Handle[M]):
    """One moment of a sandbox, which never changes."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        self.sandbox_id: str = body["sandbox_id"]
        self.parent_id: str | None = body["parent_id"]
        self.name: str | None = body["name"]
        self.kind: str = body["kind"]
        self.by_guest: bool = body.get("by_guest", False)  # if so, it ends with its sandbox, named or not
        self.by_agent: bool = body.get("by_agent", False)  # if not, an agent key cannot delete it
        self.memory: bool = body["memory"]
        self.tier: str = body["tier"]
        self.size_bytes: int = body["size_bytes"]
        self.created_at: float = body["created_at"]

    def __repr__(self) -> str:
        return f"<Checkpoint {self.id} {self.name or self.kind}>"

    @call
    async def delete(self, *, idempotency_key: str | None = None) -> None:
        await self._client.json("DELETE", f"/checkpoints/{self.id}", key=idempotency_key)


class Checkpoints(SandboxHandle[M]):
    @call
    async def checkpoint(
        self, name: str | None = None, memory: bool = True, *, idempotency_key: str | None = None
    ) -> Checkpoint[M]:
        """Save this moment. A named checkpoint outlives the sandbox; `memory=False` keeps files alone."""
        body = {"name": name, "memory": memory}
        return Checkpoint(
            self._client,
            await self._client.json("POST", f"{self._path}/checkpoints", body, key=idempotency_key),
        )

    @call
    async def checkpoints(self) -> list[Checkpoint[M]]:
        """Its own checkpoints and those that it descends from, oldest first."""
        return [
            Checkpoint(self._client, each)
            for each in await self._client.json("GET", f"{self._path}/checkpoints")
        ]

    @call
    async def delete_checkpoint(
        self, checkpoint: str | Checkpoint[Any], *, idempotency_key: str | None = None
    ) -> Checkpoint[M]:
        """Delete one of its own, by id or name. One that it only descends from is not found."""
        path = f"{self._path}/checkpoints/{segment(checkpoint)}"
        return Checkpoint(self._client, await self._client.json("DELETE", path, key=idempotency_key))

    @call
    async def rollback(
        self, checkpoint: str | Checkpoint[Any], *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Run on from a checkpoint. What it had until now becomes a checkpoint of the kind `undo`."""
        body = {"checkpoint": getattr(checkpoint, "id", checkpoint)}
        return await self._change("POST", "/rollback", body, idempotency_key)

"""Checkpoints, and going back to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.client import Client
from torpor.sdk.images import ImageInfo
from torpor.sdk.values import SandboxInfo, Tier, segment


class BaseCheckpoint(Handle):
    """The fields of a checkpoint."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        """The checkpoint's id."""
        self.sandbox_id: str = body["sandbox_id"]
        """The sandbox of which it was taken."""
        self.parent_id: str | None = body["parent_id"]
        """The checkpoint that it descends from."""
        self.name: str | None = body["name"]
        """Its name, if it was given one."""
        self.kind: str = body["kind"]
        """Why it was taken, such as `manual`, `fork`, `ask` or `undo`."""
        self.by_guest: bool = body.get("by_guest", False)
        """Whether the guest took it itself. If so, it ends with its sandbox, named or not."""
        self.by_agent: bool = body.get("by_agent", False)
        """Whether an agent key made it. If not, an agent key cannot delete it."""
        self.memory: bool = body["memory"]
        """Whether it holds the processes as well as the files."""
        self.tier: Tier = body["tier"]
        """Where it is stored."""
        self.size_bytes: int = body["size_bytes"]
        """The size of all that it restores, in bytes."""
        self.added_bytes: int = body.get("added_bytes", self.size_bytes)
        """The bytes that its save wrote. It shares the rest with earlier checkpoints."""
        self.created_at: float = body["created_at"]
        """When it was taken, as Unix time."""

    def __repr__(self) -> str:
        return f"<Checkpoint {self.id} {self.name or self.kind}>"


class AsyncCheckpoint(BaseCheckpoint):
    """One saved moment of a sandbox, which never changes."""

    async def delete(self, *, idempotency_key: str | None = None) -> None:
        """Delete this checkpoint."""
        await self._client.json("DELETE", f"/checkpoints/{self.id}", key=idempotency_key)


class CheckpointCalls(SandboxHandle):
    async def checkpoint(
        self, name: str | None = None, memory: bool = True, *, idempotency_key: str | None = None
    ) -> AsyncCheckpoint:
        """Save this moment. A named checkpoint outlives the sandbox; `memory=False` keeps files alone."""
        body = {"name": name, "memory": memory}
        return AsyncCheckpoint(
            self._client,
            await self._client.json("POST", f"{self._path}/checkpoints", body, key=idempotency_key),
        )

    async def commit(self, name: str, *, idempotency_key: str | None = None) -> ImageInfo:
        """Make an image of its present files, in place of any of that name. The sandbox goes on."""
        body = await self._client.json("POST", f"{self._path}/commit", {"name": name}, key=idempotency_key)
        return ImageInfo.from_json(body)

    async def checkpoints(self) -> list[AsyncCheckpoint]:
        """List its own checkpoints and those that it descends from, oldest first."""
        return [
            AsyncCheckpoint(self._client, each)
            for each in await self._client.json("GET", f"{self._path}/checkpoints")
        ]

    async def delete_checkpoint(
        self, checkpoint: str | BaseCheckpoint, *, idempotency_key: str | None = None
    ) -> AsyncCheckpoint:
        """Delete one of its own checkpoints, by id or name. One that it only descends from is not found."""
        path = f"{self._path}/checkpoints/{segment(checkpoint)}"
        return AsyncCheckpoint(self._client, await self._client.json("DELETE", path, key=idempotency_key))

    async def rollback(
        self, checkpoint: str | BaseCheckpoint, *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Run on from a checkpoint. What it had until now becomes a checkpoint of the kind `undo`."""
        body = {"checkpoint": getattr(checkpoint, "id", checkpoint)}
        return await self._change("POST", "/rollback", body, idempotency_key)

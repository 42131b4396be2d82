"""Named folders that outlive sandboxes."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping
from typing import Any, Self

from torpor.sdk.base import Handle
from torpor.sdk.client import Client
from torpor.sdk.values import UNSET, IfExists, Unset, given, segment

HostPaths = Mapping[str, str | os.PathLike[str]]


def name_of(thing: Any) -> Any:
    """Return the name of an image, a secret or a volume that was given as an object or by name."""
    return getattr(thing, "name", thing) if thing is not UNSET else thing


def names_in(things: Any) -> Any:
    """Apply `name_of` to a list of secrets, or to the values of a map of volumes."""
    if isinstance(things, Mapping):
        return {path: name_of(thing) for path, thing in things.items()}
    return [name_of(thing) for thing in things] if isinstance(things, list | tuple) else things


def absolute(mounts: Any) -> Any:
    """Make the host's paths in `mounts` absolute. The server refuses whatever else is wrong with them."""

    def resolve(source: Any) -> Any:
        text = os.fspath(source) if isinstance(source, os.PathLike) else source
        if not isinstance(text, str) or text.lower() in ("", ":ro", ":rw"):
            return text
        path, mode = (text[:-3], text[-3:]) if text[-3:].lower() in (":ro", ":rw") else (text, "")
        return os.path.join(os.getcwd(), os.path.expanduser(path)) + mode

    return {path: resolve(each) for path, each in mounts.items()} if isinstance(mounts, Mapping) else mounts


class BaseVolume(Handle):
    """The fields of a volume, as they were when this handle was made."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = body["id"]
        """The volume's id."""
        self.name: str = body["name"]
        """Its name."""
        self.host: str = body["host"]
        """The host that holds it."""
        self.created_at: float = body["created_at"]
        """When it was created, as Unix time."""
        self.size_mb: int | None = body.get("size_mb")
        """Its size in MiB. None for an old volume that has no limit."""
        self.writer: str | None = body["writer"]
        """The id of the sandbox that may write it, when this handle was made."""
        self.readers: list[str] = body["readers"]
        """The ids of the sandboxes that may read it, when this handle was made."""
        self.by_agent: bool = body.get("by_agent", False)
        """Whether an agent key made it. If not, an agent key can only read it."""
        self._own = {"id": self.id}  # so that no call reaches a later volume of the same name
        self._path = f"/volumes/{segment(self.name)}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class AsyncVolume(BaseVolume):
    """A named folder that outlives sandboxes.

    Mount one with `create(volumes={"/data": "name"})`, or read-only with `"name:ro"`.
    """

    @classmethod
    async def create(
        cls,
        name: str,
        *,
        size_mb: int | Unset = UNSET,
        if_exists: IfExists = "error",
        idempotency_key: str | None = None,
    ) -> Self:
        """Create an empty volume, by default of 10,240 MiB.

        With `if_exists="get"`, one that already has the name is returned as it is.
        """
        client, body = cls._connect(), given(name=name, size_mb=size_mb, if_exists=if_exists)
        return cls(client, await client.json("POST", "/volumes", body, key=idempotency_key))

    @classmethod
    async def get(cls, name: str) -> Self:
        """Find a volume by name."""
        client = cls._connect()
        return cls(client, await client.json("GET", f"/volumes/{segment(name)}"))

    @classmethod
    async def list(cls) -> builtins.list[AsyncVolume]:
        """List the volumes."""
        client = cls._connect()
        return [cls(client, body) for body in await client.json("GET", "/volumes")]

    async def update(self, *, size_mb: int, idempotency_key: str | None = None) -> None:
        """Change its size, also while it is mounted."""
        body = await self._client.json(
            "PATCH", self._path, {"size_mb": size_mb}, params=self._own, key=idempotency_key
        )
        self.size_mb = body["size_mb"]

    async def used_bytes(self) -> int:
        """Fetch how many bytes of its size are taken now."""
        return int((await self._client.json("GET", f"{self._path}/usage", params=self._own))["used_bytes"])

    async def delete(self, *, idempotency_key: str | None = None) -> None:
        """Remove it and its files for good. No sandbox but a terminated one may have it."""
        await self._client.json("DELETE", self._path, params=self._own, key=idempotency_key)

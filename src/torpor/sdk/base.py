"""What each group of a sandbox's calls stands on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torpor.sdk.modes import Handle, M
from torpor.sdk.values import SandboxInfo

if TYPE_CHECKING:
    from torpor.sdk.client import Client


class SandboxHandle(Handle[M]):
    def __init__(self, client: Client, body: Mapping[str, Any], *, created: bool = False) -> None:
        self._client = client
        self.created = created  # whether the call that returned this handle made the sandbox
        self.id: str = body["id"]
        self.last_info = SandboxInfo.from_json(body)  # as this handle last saw it; `info()` asks again
        self._path = f"/sandboxes/{self.id}"

    @property
    def name(self) -> str | None:
        return self.last_info.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SandboxHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def _change(
        self, method: str, suffix: str, body: Any = None, key: str | None = None
    ) -> SandboxInfo:
        """A call whose reply is the sandbox."""
        self.last_info = SandboxInfo.from_json(
            await self._client.json(method, self._path + suffix, body, key=key)
        )
        return self.last_info

"""`Secret` and `AsyncSecret`: values that a sandbox can use and cannot read."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torpor.errors import InvalidError
from torpor.sdk.modes import Async, Handle, M, Sync, call, class_call
from torpor.sdk.values import segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client

S = TypeVar("S")  # the class itself


class _Delete:
    """Serves as `secret.delete()` and as `Secret.delete(name)`."""

    def __get__(self, instance: Any, owner: Any) -> Any:
        return owner._delete_named if instance is None else instance._delete


class BaseSecret(Handle[M], Generic[M, S]):
    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.name: str = body["name"]
        self.hosts: builtins.list[str] = body["hosts"]
        self.header: str = body["header"]
        self.basic_user: str | None = body["basic_user"]
        self.env: str | None = body["env"]
        self.placeholder: str = body["placeholder"]
        self.updated_at: float = body["updated_at"]

    def __repr__(self) -> str:
        return f"<Secret {self.name} for {', '.join(self.hosts)}>"

    @class_call
    async def set(
        cls: Any,
        name: str,
        value: str | bytes,
        hosts: Sequence[str] | None = None,
        header: str = "Authorization",
        basic_user: str | None = None,
        env: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> S:
        """Store a value that the daemon puts into `header` of each request to `hosts`.

        Sandboxes that name the secret find a placeholder in the variable `env`. With `basic_user` the
        value is the password of Basic auth. Without `hosts`, an existing secret gets a new value.
        """
        if isinstance(value, bytes):
            try:
                value = value.decode("utf-16" if value[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
            except UnicodeError:
                raise InvalidError("a secret's value must be text", code="invalid_secret") from None
        body = {"value": value, "hosts": [hosts] if isinstance(hosts, str) else hosts, "header": header}
        body |= {"basic_user": basic_user, "env": env}
        client = cls._connect()
        made: S = cls(
            client, await client.json("PUT", f"/secrets/{segment(name)}", body, key=idempotency_key)
        )
        return made

    @class_call
    async def get(cls: Any, name: str) -> S:
        """All but the value, which nothing gives back."""
        client = cls._connect()
        found: S = cls(client, await client.json("GET", f"/secrets/{segment(name)}"))
        return found

    @class_call
    async def list(cls: Any) -> builtins.list[S]:
        client = cls._connect()
        return [cls(client, body) for body in await client.json("GET", "/secrets")]

    @class_call
    async def _delete_named(cls: Any, name: str, *, idempotency_key: str | None = None) -> None:
        await cls._connect().json("DELETE", f"/secrets/{segment(name)}", key=idempotency_key)

    @call
    async def _delete(self, *, idempotency_key: str | None = None) -> None:
        await self._client.json("DELETE", f"/secrets/{segment(self.name)}", key=idempotency_key)

    delete = _Delete()


class Secret(BaseSecret[Sync, "Secret"]):
    """A credential that the daemon adds to a sandbox's requests."""

    _blocking = True


class AsyncSecret(BaseSecret[Async, "AsyncSecret"]):
    """`Secret` for asyncio."""

    _blocking = False

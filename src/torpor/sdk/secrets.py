"""Secrets: values that a sandbox can use and cannot read."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torpor.errors import InvalidError
from torpor.sdk.base import Handle
from torpor.sdk.client import Client, connect
from torpor.sdk.transport import finish
from torpor.sdk.values import segment


class BaseSecret(Handle):
    """The fields of a secret. Its value is not among them."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self.name: str = body["name"]
        """The secret's name."""
        self.hosts: list[str] = body["hosts"]
        """The hosts whose requests get the value."""
        self.header: str = body["header"]
        """The request header that carries it."""
        self.basic_user: str | None = body["basic_user"]
        """The user name, if the value is the password of Basic auth."""
        self.env: str | None = body["env"]
        """The variable in which a sandbox finds the placeholder."""
        self.placeholder: str = body["placeholder"]
        """The text that a sandbox sees in place of the value."""
        self.updated_at: float = body["updated_at"]
        """When it was last set, as Unix time."""

    def __repr__(self) -> str:
        return f"<Secret {self.name} for {', '.join(self.hosts)}>"


class AsyncSecret(BaseSecret):
    """A credential that the daemon adds to a sandbox's requests."""

    @classmethod
    async def set(
        cls,
        name: str,
        value: str | bytes,
        hosts: Sequence[str] | None = None,
        header: str = "Authorization",
        basic_user: str | None = None,
        env: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Self:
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
        return cls(client, await client.json("PUT", f"/secrets/{segment(name)}", body, key=idempotency_key))

    @classmethod
    async def get(cls, name: str) -> Self:
        """Describe a secret. Nothing gives its value back."""
        client = cls._connect()
        return cls(client, await client.json("GET", f"/secrets/{segment(name)}"))

    @classmethod
    async def list(cls) -> builtins.list[AsyncSecret]:
        """List the secrets, without their values."""
        client = cls._connect()
        return [cls(client, body) for body in await client.json("GET", "/secrets")]

    # `name` stands where `self` would, so that one method serves both an instance and the class.
    async def delete(name: str | BaseSecret, *, idempotency_key: str | None = None) -> None:
        """Delete a secret, as `secret.delete()` or `Secret.delete(name)`.

        Sandboxes that name it go on without it.
        """
        await _delete(name, idempotency_key, blocking=False)


class BlockingSecret(BaseSecret):
    """The part of `Secret` that cannot be generated."""

    def delete(name: str | BaseSecret, *, idempotency_key: str | None = None) -> None:
        """Delete a secret, as `secret.delete()` or `Secret.delete(name)`.

        Sandboxes that name it go on without it.
        """
        finish(_delete(name, idempotency_key, blocking=True))


async def _delete(secret: str | BaseSecret, key: str | None, *, blocking: bool) -> None:
    if isinstance(secret, BaseSecret):
        client, name = secret._client, secret.name
    else:
        client, name = connect(blocking=blocking), secret
    await client.json("DELETE", f"/secrets/{segment(name)}", key=key)

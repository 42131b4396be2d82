"""Storing, listing and deleting secrets. No route gives a value back."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field, SecretStr

from torpor.bounds import AtMost, Word
from torpor.errors import InvalidError
from torpor.features.secrets.feature import Secrets
from torpor.features.secrets.sealing import MAX_VALUE_BYTES
from torpor.network.rules import RuleList
from torpor.records.secrets import SecretRecord
from torpor.routes.access import Admin, Read
from torpor.routes.common import Body, make_router

router = make_router("secrets")

# The blanks around a value are dropped before its own limit applies.
SecretValue = Annotated[SecretStr, AtMost(2 * MAX_VALUE_BYTES, "secret_too_large")]


class SetSecret(Body):
    value: SecretValue
    hosts: RuleList | None = Field(default=None, description="Leave it out to change the value alone.")
    header: Word = "Authorization"
    basic_user: Word | None = None
    env: Word | None = Field(default=None, description="The variable that holds the placeholder.")


class SecretView(BaseModel):
    name: str
    hosts: list[str]
    header: str
    basic_user: str | None
    env: str | None
    placeholder: str
    updated_at: float


def _view(record: SecretRecord) -> SecretView:
    return SecretView.model_validate(vars(record))


@router.put("/secrets/{name}")
async def set_secret(call: Admin, name: str, body: SetSecret) -> SecretView:
    """Store or rotate a secret. No route gives its value back."""
    secrets, use = call.host.use(Secrets), body.model_dump(exclude={"value"})
    if body.hosts is None and (body.header, body.basic_user, body.env) != ("Authorization", None, None):
        raise InvalidError(
            "give the secret's hosts too; without them only its value changes", code="invalid_secret"
        )
    value = body.value.get_secret_value()
    return _view(
        await call.once(SecretRecord, lambda r: secrets.put(call.project_id, name, value, **use, receipt=r))
    )


@router.get("/secrets")
async def list_secrets(call: Read) -> list[SecretView]:
    """List the secrets, without their values."""
    return [_view(each) for each in await call.host.use(Secrets).all(call.project_id)]


@router.get("/secrets/{name}")
async def get_secret(call: Read, name: str) -> SecretView:
    """Describe a secret. Nothing gives its value back."""
    return _view(await call.host.use(Secrets).get(call.project_id, name))


@router.delete("/secrets/{name}")
async def delete_secret(call: Admin, name: str) -> SecretView:
    """Delete a secret. Sandboxes that name it go on without it."""
    secrets = call.host.use(Secrets)
    return _view(await call.once(SecretRecord, lambda r: secrets.delete(call.project_id, name, r)))

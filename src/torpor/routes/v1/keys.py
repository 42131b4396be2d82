"""API keys. Only the local socket reaches beyond one project."""

from __future__ import annotations

import dataclasses
import hashlib
import hmac
import os
from typing import Annotated

from pydantic import BaseModel, Field

from torpor.bounds import AtMost
from torpor.core.idempotency import Receipt
from torpor.core.principal import Role
from torpor.errors import ForbiddenError
from torpor.features.auth.keys import Keys, format_key
from torpor.network.rules import RuleList
from torpor.records.keys import KeyRecord
from torpor.records.spec import Name, Seconds
from torpor.routes.access import Admin, Call, Read
from torpor.routes.common import Body, make_router

router = make_router("keys")


class CreateKey(Body):
    name: Name | None = Field(default=None, description="Events show it as their actor. Default: the id.")
    role: Role = Role.ADMIN
    project: Name | None = Field(default=None, description="Default: the caller's.")
    expires_in: Seconds | None = None
    egress: RuleList | None = Field(
        default=None, description="The most that an agent key's sandboxes may reach. Null is the internet."
    )
    secrets: Annotated[list[Name], AtMost(256)] = Field(
        default=[], description="The secrets that an agent key may use."
    )


class KeyView(BaseModel):
    id: str
    name: str
    project: str
    role: Role
    status: str = Field(description="`active`, `expired` or `revoked`.")
    egress: list[str] | None
    secrets: list[str]
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    last_used_at: float | None = Field(description="To the minute.")


class NewKey(KeyView):
    key: str = Field(description="It is not stored, and cannot be shown again.")


class Caller(BaseModel):
    name: str
    project: str
    role: Role
    key_id: str | None
    egress: list[str] | None
    secrets: list[str]


def _view(call: Call, key: KeyRecord) -> KeyView:
    return KeyView.model_validate(
        vars(key) | {"project": key.project_id, "status": key.status(call.host.clock.now())}
    )


def _managed_project(call: Call, project: str | None) -> str | None:
    """The project whose keys the caller may manage. None is all of them."""
    if call.who.key_id is None:
        return project
    if project not in (None, call.project_id):
        raise ForbiddenError(
            f"this key belongs to the project {call.project_id}; for another one, run the command on the "
            "server's host with TORPOR_URL unset"
        )
    return call.project_id


@router.post("/keys")
async def create_key(call: Admin, body: CreateKey | None = None) -> NewKey:
    """Make an API key. The reply is the only place where it is shown."""
    keys, options = call.host.use(Keys), body or CreateKey()
    project = _managed_project(call, options.project) or call.project_id
    # A repeated call must give the same key, which is stored nowhere. So the key derives from the
    # idempotency key, and the receipt is filed under a digest of that.
    seed = call.key.encode() if call.key else os.urandom(32)
    filed = dataclasses.replace(call, key=call.key and hashlib.sha256(seed).hexdigest())

    def key_of(record: KeyRecord) -> str:
        return format_key(
            hmac.digest(call.host.operator_key, b"api key " + record.id.encode() + seed, "sha256")
        )

    async def create(receipt: Receipt[KeyRecord]) -> KeyRecord:
        record = keys.plan(project, **options.model_dump(exclude={"project"}))
        return await keys.create(record, key_of(record), receipt)

    made = await filed.once(KeyRecord, create)
    return NewKey(**vars(_view(call, made)), key=key_of(made))


@router.get("/keys")
async def list_keys(call: Admin, project: Name | None = None) -> list[KeyView]:
    """List keys, the expired and revoked ones too."""
    return [_view(call, key) for key in await call.host.use(Keys).listed(_managed_project(call, project))]


@router.delete("/keys/{key}")
async def revoke_key(call: Admin, key: str, project: Name | None = None) -> KeyView:
    """Revoke a key, given its id, its name or the key itself. Its calls that are under way are cut off."""
    keys, within = call.host.use(Keys), _managed_project(call, project)
    return _view(call, await call.once(KeyRecord, lambda receipt: keys.revoke(within, key, receipt)))


@router.get("/whoami")
async def get_caller(call: Read) -> Caller:
    """Describe the key that makes this call."""
    return Caller.model_validate(vars(call.who) | {"project": call.project_id})

"""E2B's secrets. They name no hosts: each goes wherever a sandbox's network rules refer to it."""

from __future__ import annotations

import contextlib
from typing import Any

import sqlalchemy as sa
from fastapi import Response

from torpor.core.idempotency import Receipt
from torpor.e2b.bodies import Body, NextToken, PageSize, Word, make_router, paged, rfc3339
from torpor.errors import ConflictError, NotFoundError
from torpor.features.secrets.feature import Secrets
from torpor.records import e2b
from torpor.records.e2b import E2bKind
from torpor.records.secrets import SecretRecord
from torpor.records.spec import Labels
from torpor.routes.access import Admin, Call, Read
from torpor.routes.v1.secrets import SecretValue

router = make_router()


class NewValue(Body):
    value: SecretValue
    metadata: Labels | None = None


class NewSecret(NewValue):
    name: Word


async def _view(call: Call, secret: SecretRecord) -> dict[str, Any]:
    stored = await call.host.records.read(lambda c: e2b.get(c, call.project_id, E2bKind.SECRET, secret.name))
    return {
        "secretID": secret.name,
        "name": secret.name,
        "currentVersion": stored.get("count", 1),
        "metadata": stored.get("metadata", {}),
        "createdAt": rfc3339(stored.get("created_at", secret.updated_at)),
        "updatedAt": rfc3339(secret.updated_at),
    }


async def _put(call: Call, name: str, body: NewValue, *, new: bool) -> dict[str, Any]:
    secrets = call.host.use(Secrets)

    async def work(receipt: Receipt[SecretRecord]) -> SecretRecord:
        def written(connection: sa.Connection, secret: SecretRecord) -> None:
            stored = {} if new else e2b.get(connection, call.project_id, E2bKind.SECRET, name)
            stored = {
                "created_at": secret.updated_at,
                **stored,
                "count": 1 if new else stored.get("count", 1) + 1,
            }
            stored |= {} if body.metadata is None else {"metadata": body.metadata}
            e2b.put(connection, call.project_id, E2bKind.SECRET, name, stored)
            receipt(connection, secret)

        with contextlib.suppress(NotFoundError):
            if new and await secrets.get(call.project_id, name):
                raise ConflictError(f"there is a secret {name!r} already; update it", code="name_taken")
        value, hosts = body.value.get_secret_value(), () if new else None
        return await secrets.put(call.project_id, name, value, hosts=hosts, unbound=True, receipt=written)

    return await _view(call, await call.once(SecretRecord, work))


@router.post("/secrets", status_code=201)
async def create_secret(call: Admin, body: NewSecret) -> dict[str, Any]:
    return await _put(call, body.name, body, new=True)


@router.post("/secrets/{name}")
async def update_secret(call: Admin, name: str, body: NewValue) -> dict[str, Any]:
    return await _put(call, name, body, new=False)


@router.get("/secrets")
async def list_secrets(
    call: Read, response: Response, limit: PageSize = 100, cursor: NextToken = None
) -> list[dict[str, Any]]:
    numbered = list(enumerate(await call.host.use(Secrets).all(call.project_id), 1))[cursor or 0 :]
    return [await _view(call, each) for each in paged(response, numbered, limit)]


@router.get("/secrets/{name}")
async def get_secret(call: Read, name: str) -> dict[str, Any]:
    return await _view(call, await call.host.use(Secrets).get(call.project_id, name))


@router.delete("/secrets/{name}", status_code=204)
async def delete_secret(call: Admin, name: str) -> None:
    await call.host.use(Secrets).delete(
        call.project_id,
        name,
        lambda connection, _: e2b.remove(connection, call.project_id, E2bKind.SECRET, name),
    )

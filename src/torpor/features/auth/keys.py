"""Makes, checks and revokes API keys."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Sequence

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.ids import new_id
from torpor.core.principal import RESERVED_NAMES, Principal, Role
from torpor.errors import ConflictError, InvalidError, NotFoundError, UnauthorizedError
from torpor.features.auth.open_requests import OpenRequests
from torpor.features.auth.rate_limit import RateLimit
from torpor.network.rules import parse_rules
from torpor.records import keys
from torpor.records.database import freeing_space
from torpor.records.keys import KeyRecord, table

PREFIX = "torpor_"
# Some of E2B's clients refuse a key without their own prefix, so either one may stand before the digits.
_KEY = re.compile(r"(?:torpor|e2b)_([0-9a-f]{40})")
_USE_NOTED_SECONDS = 60
_NO_SESSION = table.c.session_of.is_(None)


def format_key(entropy: bytes) -> str:
    return PREFIX + entropy[:20].hex()


def _digest(key: str) -> str:
    """The stored hash of a key. A key is 160 random bits, which need neither salt nor a slow hash."""
    match = _KEY.fullmatch(key)
    return hashlib.sha256(match[1].encode()).hexdigest() if match else ""


class Keys(Feature):
    def plan(
        self,
        project_id: str,
        role: Role,
        *,
        name: str | None = None,
        expires_in: float | None = None,
        egress: Sequence[str] | None = None,
        secrets: Sequence[str] = (),
    ) -> KeyRecord:
        """Validate a new key's options and return its record, which `create` stores."""
        if role is not Role.AGENT and (egress is not None or secrets):
            raise InvalidError("only an agent key has an egress ceiling and secrets; give it the role agent")
        if name is not None and name.lower() in RESERVED_NAMES:
            raise InvalidError(f"the trail uses {name!r} for itself; choose another", code="invalid_name")
        key_id, now = new_id("key"), self.host.clock.now()
        return KeyRecord(
            id=key_id,
            project_id=project_id,
            name=name or key_id,
            role=role.value,
            egress=None if egress is None else [str(rule) for rule in parse_rules(egress)],
            secrets=sorted(set(secrets)),
            created_at=now,
            expires_at=None if expires_in is None else now + expires_in,
        )

    async def create(
        self, record: KeyRecord, key: str, receipt: Receipt[KeyRecord] = no_receipt
    ) -> KeyRecord:
        """Store a record from `plan`, with the digest of a key from `format_key`."""

        def write(connection: sa.Connection) -> None:
            keys.insert(connection, record, _digest(key))
            self._add_event(connection, record, "key_created")
            receipt(connection, record)

        await self.host.records.write(write)
        return record

    async def open_session(self, who: Principal, seconds: float) -> str:
        """Make a session key.

        It acts as the caller, is in no list, and ends no later than the caller's key.
        """
        key, now, key_id = format_key(os.urandom(20)), self.host.clock.now(), new_id("key")
        own = KeyRecord(key_id, who.project_id, who.name, who.role.value, None, [], now, session_of="local")

        def write(connection: sa.Connection) -> None:
            connection.execute(
                table.delete().where(table.c.session_of.is_not(None), table.c.expires_at < now)
            )
            parent = keys.where(connection, table.c.id == who.key_id)[0] if who.key_id else own
            session = dataclasses.replace(
                parent,
                id=key_id,
                expires_at=min(now + seconds, parent.expires_at or math.inf),
                session_of=parent.session_of or parent.id,
            )
            keys.insert(connection, session, _digest(key))

        await self.host.records.write(write)
        return key

    async def is_session(self, who: Principal) -> bool:
        own = table.c.id == who.key_id, ~_NO_SESSION
        return bool(await self.host.records.read(lambda connection: keys.where(connection, *own)))

    async def end_session(self, who: Principal) -> None:
        own, now = (table.c.id == who.key_id) & ~_NO_SESSION, self.host.clock.now()

        async def end() -> None:
            if not (ended := await self.host.records.write(lambda c: keys.update(c, own, revoked_at=now))):
                message = "the caller is no session of the console; `torpor key revoke` ends an API key"
                raise InvalidError(message, code="not_a_session")
            self.host.use(OpenRequests).cancel_for_keys(ended)

        with freeing_space():  # a full disk must not keep anybody signed in
            await self.host.tasks.shielded(end())

    async def listed(self, project_id: str | None) -> list[KeyRecord]:
        """The API keys of a project, or with None of every project."""
        await self.host.records.flush()
        return await self.host.records.read(lambda c: keys.where(c, _of(project_id), _NO_SESSION))

    async def revoke(
        self, project_id: str | None, reference: str, receipt: Receipt[KeyRecord] = no_receipt
    ) -> KeyRecord:
        """Revoke a key and its sessions, and cancel their open requests. Repeating this is harmless.

        `reference` is an id, a name or the key itself. With no `project_id`, it may be in any project.
        """
        ended: list[str] = []

        def write(connection: sa.Connection) -> KeyRecord:
            record = _find(connection, project_id, reference)
            if record.revoked_at is None:
                record = dataclasses.replace(record, revoked_at=(now := self.host.clock.now()))
                with_sessions = (table.c.id == record.id) | (table.c.session_of == record.id)
                ended.extend(keys.update(connection, with_sessions, revoked_at=now))
                self._add_event(connection, record, "key_revoked")
            receipt(connection, record)
            return record

        record = await self.host.records.write(write)
        self.host.use(OpenRequests).cancel_for_keys(ended)
        return record

    async def cut_revoked(self) -> None:
        """End the requests whose key another host has revoked."""
        requests = self.host.use(OpenRequests)
        if in_use := requests.keys_in_use():
            query = sa.select(table.c.id).where(table.c.id.in_(in_use), table.c.revoked_at.is_not(None))
            requests.cancel_for_keys(await self.host.records.read(lambda c: c.scalars(query).all()))

    async def identify(self, secret: str | None) -> Principal:
        if not secret:
            await self.host.use(RateLimit).count(None)
            raise UnauthorizedError("this server needs an API key; set TORPOR_API_KEY")
        return await self._identify(table.c.digest == _digest(secret))

    async def holder(self, key_id: str) -> Principal:
        """The principal of a key by its id, for a token that was issued to that key and ends with it."""
        return await self._identify(table.c.id == key_id)

    async def _identify(self, condition: sa.ColumnElement[bool]) -> Principal:
        found = await self.host.records.read(lambda c: keys.where(c, condition))
        if not found or found[0].status(self.host.clock.now()) != "active":
            await self.host.use(RateLimit).count(None)
        if not found:
            raise UnauthorizedError("this server knows no such API key; check TORPOR_API_KEY")
        key, now = found[0], self.host.clock.now()
        if (status := key.status(now)) != "active":
            message = f"the API key {key.name} is {status}; an admin makes another with `torpor key create`"
            if key.session_of is not None:
                message = "this session has ended; sign in again"
            raise UnauthorizedError(message, code=f"key_{status}")
        if abs(now - (key.last_used_at or 0)) > _USE_NOTED_SECONDS:
            self.host.records.write_later(lambda c: keys.update(c, table.c.id == key.id, last_used_at=now))
        seconds_left = None if key.expires_at is None else key.expires_at - now
        self.host.use(OpenRequests).bind_key(key.id, seconds_left)
        await self.host.use(RateLimit).count(key.session_of or key.id)
        ceiling = None if key.egress is None else tuple(key.egress)
        return Principal(key.project_id, Role(key.role), key.name, key.id, ceiling, tuple(key.secrets))

    def _add_event(self, connection: sa.Connection, key: KeyRecord, kind: str) -> None:
        data = {
            name: getattr(key, name) for name in ("id", "name", "role", "egress", "secrets", "expires_at")
        }
        self.host.events.add(connection, key.project_id, None, kind, data)


def _of(project_id: str | None) -> sa.ColumnElement[bool]:
    return sa.true() if project_id is None else table.c.project_id == project_id


def _find(connection: sa.Connection, project_id: str | None, reference: str) -> KeyRecord:
    if reference.isascii() and reference.isprintable():
        exact = (table.c.id == reference) | (table.c.digest == _digest(reference))
        found = keys.where(connection, _of(project_id), exact)
        found = found or keys.where(connection, _of(project_id), _NO_SESSION, table.c.name == reference)
        if len(live := [key for key in found if key.revoked_at is None]) > 1:
            message = (
                f"several keys are named {reference}; give an id: {', '.join(key.id for key in live[:9])}"
            )
            raise ConflictError(message, code="ambiguous_name")
        if found:
            return (live or found)[-1]
    # The reference stays out of the message, since it may be a mistyped key.
    raise NotFoundError(
        "there is no such key; `torpor key list` shows those that exist", code="key_not_found"
    )

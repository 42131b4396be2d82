"""Tokens for a sandbox or a volume. Each is derived from the operator key, and ends with its API key."""

from __future__ import annotations

import base64
import hashlib
import hmac
from collections.abc import Mapping

import sqlalchemy as sa

from torpor.core import principal
from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.e2b.state import E2bState
from torpor.errors import UnauthorizedError
from torpor.features.auth.keys import Keys
from torpor.features.auth.rate_limit import RateLimit
from torpor.records import e2b
from torpor.records.database import after_commit
from torpor.records.sandboxes import SandboxRecord

_LOCAL = "local"  # in place of a key's id, for the owner of the daemon's socket
_PRUNE_SECONDS = 60


def mac(host: Host, *parts: str) -> str:
    return hmac.digest(host.operator_key, ascii(("e2b", *parts)).encode(), "sha256")[:20].hex()


def same(offered: str, wanted: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), wanted.encode())


def issue(host: Host, subject: str, key_id: str | None) -> str:
    return f"{key_id or _LOCAL}-{mac(host, 'access', subject, key_id or _LOCAL)}"


async def bearer(host: Host, subject: str, token: str | None) -> Principal:
    """Check an access token, and make the holder of its key the request's principal."""
    key_id = (token or "").partition("-")[0]
    if not token or not same(token, issue(host, subject, key_id)):
        await host.use(RateLimit).count(None)
        raise UnauthorizedError("the access token is missing or wrong; connect again to get one")
    who = principal.LOCAL if key_id == _LOCAL else await host.use(Keys).holder(key_id)
    principal.current.set(who)
    return who


def for_traffic(host: Host, sandbox_id: str, key_id: str | None) -> str:
    """Make a traffic token. One part opens private ports; the other opens contexts, and ends with its key."""
    return f"{mac(host, 'traffic', sandbox_id)}.{issue(host, f'contexts of {sandbox_id}', key_id)}"


def opens_ports(host: Host, sandbox_id: str, token: str) -> bool:
    return same(token.partition(".")[0], mac(host, "traffic", sandbox_id))


async def contexts_bearer(host: Host, sandbox_id: str, token: str) -> Principal:
    """Like `bearer`, for a traffic token."""
    return await bearer(host, f"contexts of {sandbox_id}", token.partition(".")[2])


def note_holder(
    host: Host, e2b_state: E2bState, connection: sa.Connection, record: SandboxRecord, who: Principal
) -> None:
    e2b.add_holder(connection, record, who.key_id or _LOCAL)
    if abs(host.clock.now() - e2b_state.pruned_at) > _PRUNE_SECONDS:
        e2b.prune_holders(connection)
        after_commit(connection, lambda: setattr(e2b_state, "pruned_at", host.clock.now()))


async def ensure_holder(host: Host, e2b_state: E2bState, record: SandboxRecord, who: Principal) -> None:
    if not await host.records.read(lambda c: e2b.has_holder(c, record.id, who.key_id or _LOCAL)):
        await host.records.write(lambda c: note_holder(host, e2b_state, c, record, who))


async def signer(
    host: Host, sandbox_id: str | None, operation: str, query: Mapping[str, str]
) -> tuple[str, str]:
    """Find the sandbox and token behind a signed URL. The URL may name neither, so each token is tried."""
    signature = query.get("signature", "").replace(" ", "+")
    expiry = query.get("signature_expiration")

    def signs(token: str) -> bool:
        parts = [query.get("path", ""), operation, query.get("username", ""), token, *filter(None, [expiry])]
        digest = hashlib.sha256(":".join(parts).encode(errors="replace")).digest()
        return same(signature, "v1_" + base64.b64encode(digest).decode().rstrip("="))

    def search(connection: sa.Connection) -> tuple[str, str] | None:
        among = sa.true() if sandbox_id is None else e2b.holders.c.sandbox_id == sandbox_id
        rows = connection.execute(e2b.holders.select().where(among)).all()
        issued = ((row.sandbox_id, issue(host, row.sandbox_id, row.key_id)) for row in rows)
        return next((each for each in issued if signs(each[1])), None)

    if not signature.startswith("v1_") or not (found := await host.records.read(search)):
        await host.use(RateLimit).count(None)
        raise UnauthorizedError("the signature is missing or wrong")
    if expiry and not (expiry.isdecimal() and float(expiry) >= host.clock.now()):
        raise UnauthorizedError("signature is already expired")
    return found

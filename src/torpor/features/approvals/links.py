"""An approval's link. Whoever holds it can read and decide that one approval, and nothing else."""

from __future__ import annotations

import base64
import hmac

from torpor.core.host import Host
from torpor.errors import NotFoundError, UnauthorizedError
from torpor.features.approvals.store import ApprovalStore
from torpor.features.serving import Serving
from torpor.records.approvals import ApprovalRecord, Status

READABLE_SECONDS = 7 * 86400  # after the approval has ended


def path(host: Host, approval_id: str) -> str:
    """The path of an approval's link.

    Its token is derived from the operator key, so that the records, the events and the outbox never hold it.
    """
    digest = hmac.digest(host.operator_key, b"approval link 1:" + approval_id.encode(), "sha256")
    return f"/a/{approval_id}/{base64.b32encode(digest[:20]).decode().lower()}"


def url(host: Host, approval_id: str) -> str:
    return host.use(Serving).url() + path(host, approval_id)


async def follow(host: Host, approval_id: str, token: str) -> ApprovalRecord:
    """Return the approval that a link names, if its token is right and it has not expired."""
    wrong = UnauthorizedError("this link is wrong; check that it was copied whole", code="invalid_link")
    given = f"/a/{approval_id}/{token}"
    if not given.isascii() or not hmac.compare_digest(given, path(host, approval_id)):
        raise wrong
    try:
        approval = await host.use(ApprovalStore).get(approval_id)
    except NotFoundError:
        raise wrong from None
    ended_at = approval.decided_at or approval.created_at
    if approval.status is not Status.PENDING and host.clock.now() > ended_at + READABLE_SECONDS:
        message = "this link has expired; the console still shows its approval"
        raise UnauthorizedError(message, code="link_expired")
    return approval

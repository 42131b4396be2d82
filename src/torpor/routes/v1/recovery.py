"""The hosts whose requests a sandbox's journal records, so that a recovery does not repeat them."""

from __future__ import annotations

from pydantic import Field

from torpor.core.lifecycle import updating
from torpor.errors import ConflictError
from torpor.features.recovery.settings import EXTRA, normalise_hosts
from torpor.network.rules import RuleList
from torpor.records.sandboxes import SandboxRecord
from torpor.records.spec import Spec
from torpor.routes.access import Read, Run
from torpor.routes.common import Body, make_router

router = make_router("recovery")


class RecoveryHosts(Body):
    intercept: RuleList = Field(default=[], description="Requests to these are recorded, like a secret's.")
    idempotent: RuleList = Field(default=[], description="Recorded too, and honour `Idempotency-Key`.")


@router.get("/sandboxes/{sandbox}/recovery")
async def get_recovery_hosts(call: Read, sandbox: str) -> RecoveryHosts:
    """Get the hosts whose requests are recorded for recovery."""
    return RecoveryHosts(**(await call.sandbox(sandbox)).spec.extra.get(EXTRA, {}))


@router.put("/sandboxes/{sandbox}/recovery")
async def set_recovery_hosts(call: Run, sandbox: str, body: RecoveryHosts) -> RecoveryHosts:
    """Set the hosts whose requests are recorded for recovery.

    It applies to connections opened from now on.
    """
    found, hosts = await call.sandbox(sandbox), {name: normalise_hosts(listed) for name, listed in body}
    if not found.spec.recover:
        message = "it keeps no journal; update it with recover=True"
        raise ConflictError(message, code="not_recoverable", sandbox_id=found.id)

    def amend(spec: Spec) -> Spec:
        return spec.changed(extra=spec.extra | {EXTRA: hosts})

    await call.once(
        SandboxRecord, lambda r: updating.update(call.host, found.id, hosts, amend=amend, receipt=r)
    )
    return RecoveryHosts(**hosts)

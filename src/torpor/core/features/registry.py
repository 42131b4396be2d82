"""The ordered list of features. Hooks run in this order, and `close` in the reverse."""

from __future__ import annotations

from torpor.core.approvals.connections import Connections
from torpor.core.approvals.deciding import Decisions
from torpor.core.approvals.desk import Desk
from torpor.core.approvals.inside import GuestAsks
from torpor.core.approvals.rewinding import ApprovalRewinds
from torpor.core.feature import Feature
from torpor.core.features.agent_calls import AgentCalls
from torpor.core.features.autosave import Autosave
from torpor.core.features.backup import Backups
from torpor.core.features.ceilings import Ceilings
from torpor.core.features.commands import CommandActivity
from torpor.core.features.deadlines import Deadlines
from torpor.core.features.egress import Egress
from torpor.core.features.freezing import Freezing
from torpor.core.features.glimpses import Glimpses
from torpor.core.features.idle import Idle
from torpor.core.features.images import Images
from torpor.core.features.inside import Inside
from torpor.core.features.keys import Keys
from torpor.core.features.leases import Leases
from torpor.core.features.limits import Limits
from torpor.core.features.listeners import Listeners
from torpor.core.features.quotas import Quotas
from torpor.core.features.rate_limit import RateLimit
from torpor.core.features.recovery import Recovery
from torpor.core.features.requests import Requests
from torpor.core.features.secrets import Secrets
from torpor.core.features.serving import Serving
from torpor.core.features.shutdown import Shutdown
from torpor.core.features.sign_ins import SignIns
from torpor.core.features.storage import Storage
from torpor.core.features.stored import Stored
from torpor.core.features.volumes import Volumes
from torpor.core.features.webhooks import Webhooks
from torpor.core.recovery.journal import Journal
from torpor.core.recovery.unrecorded import Unrecorded
from torpor.core.settings import HostSettings

SINGLE_HOST: tuple[type[Feature], ...] = (
    # The two guards come first, so that a caller whom they refuse learns nothing from the other hooks.
    Shutdown,
    Ceilings,
    RateLimit,
    Keys,
    Serving,
    AgentCalls,
    Autosave,
    Storage,
    CommandActivity,
    Journal,
    Egress,
    Unrecorded,
    Desk,
    Decisions,
    Connections,
    Glimpses,
    GuestAsks,
    Freezing,
    Idle,
    Listeners,
    SignIns,
    Requests,
    Quotas,
    Limits,
    Images,
    Secrets,
    ApprovalRewinds,
    Leases,
    Deadlines,
    Inside,
    Recovery,
    Stored,
    Volumes,
    Webhooks,
    Backups,
)


def features() -> tuple[type[Feature], ...]:
    """The features that this daemon's settings call for."""
    if HostSettings.load().database_url is None:
        return SINGLE_HOST
    from torpor.core.fleet.member import Fleet  # a single host need not load PostgreSQL's driver

    # Before Storage, whose `start` relies on this one's check of the archive, and whose `fetch_checkpoint`
    # would download all of a checkpoint that this one can mostly copy from its neighbours on this host.
    return (Fleet, *SINGLE_HOST)

"""The ordered list of features. Hooks run in this order, and `close` in the reverse."""

from __future__ import annotations

from torpor.core.feature import Feature
from torpor.core.settings import HostSettings
from torpor.features.activity import CommandActivity
from torpor.features.approvals.connections import ConnectionApprovals
from torpor.features.approvals.decisions import ApprovalDecisions
from torpor.features.approvals.guest_asks import GuestAsks
from torpor.features.approvals.rewinding import ApprovalRewinds
from torpor.features.approvals.store import ApprovalStore
from torpor.features.approvals.webhooks import Webhooks
from torpor.features.auth.key_policy import KeyPolicy
from torpor.features.auth.keys import Keys
from torpor.features.auth.open_requests import OpenRequests
from torpor.features.auth.rate_limit import RateLimit
from torpor.features.auth.sign_ins import SignIns
from torpor.features.autosave.feature import Autosave
from torpor.features.backup.feature import Backups
from torpor.features.egress.feature import Egress
from torpor.features.egress.requests import OutboundRequests
from torpor.features.groups.feature import Groups
from torpor.features.guest_checkpoint import GuestCheckpoints
from torpor.features.idle.feature import IdleSleep
from torpor.features.images.feature import Images
from torpor.features.limits.feature import Limits
from torpor.features.limits.quotas import Quotas
from torpor.features.listeners.feature import Listeners
from torpor.features.processes.last_seen import LastSeen
from torpor.features.recovery.feature import Recovery
from torpor.features.recovery.journal import Journal
from torpor.features.recovery.unrecorded import UnrecordedTraffic
from torpor.features.secrets.feature import Secrets
from torpor.features.serving import Serving
from torpor.features.shutdown import Shutdown
from torpor.features.storage.feature import Storage
from torpor.features.timers.deadlines import Deadlines
from torpor.features.timers.run_timeout import RunTimeouts
from torpor.features.volumes.feature import Volumes
from torpor.features.volumes.mounts import HostMounts
from torpor.features.waiting.feature import Waiting

SINGLE_HOST: tuple[type[Feature], ...] = (
    # The two guards come first, so that a caller whom they refuse learns nothing from the other hooks.
    Shutdown,
    KeyPolicy,
    RateLimit,
    Keys,
    Serving,
    OpenRequests,
    Autosave,
    Storage,
    CommandActivity,
    Journal,
    Egress,
    UnrecordedTraffic,
    ApprovalStore,
    ApprovalDecisions,
    ConnectionApprovals,
    LastSeen,
    GuestAsks,
    IdleSleep,
    Waiting,
    Listeners,
    Groups,
    SignIns,
    OutboundRequests,
    Quotas,
    Limits,
    Images,
    Secrets,
    ApprovalRewinds,
    RunTimeouts,
    Deadlines,
    GuestCheckpoints,
    Volumes,
    HostMounts,
    Recovery,  # after those two, which put their settings into the form that it checks
    Webhooks,
    Backups,
)


def features() -> tuple[type[Feature], ...]:
    """The features that this daemon's settings call for."""
    if HostSettings.load().database_url is None:
        return SINGLE_HOST
    from torpor.features.fleet.feature import Fleet  # a single host need not load PostgreSQL's driver

    # Before Storage, whose `start` relies on this one's check of the archive, and whose `fetch_checkpoint`
    # would download all of a checkpoint that this one can mostly copy from its neighbours on this host.
    return (Fleet, *SINGLE_HOST)

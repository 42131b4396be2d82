"""The features that `core.approvals` is made of."""

from torpor.core.approvals.connections import Connections
from torpor.core.approvals.deciding import Decisions
from torpor.core.approvals.desk import Desk
from torpor.core.approvals.inside import GuestAsks
from torpor.core.approvals.rewinding import ApprovalRewinds

__all__ = ["ApprovalRewinds", "Connections", "Decisions", "Desk", "GuestAsks"]

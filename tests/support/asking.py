"""Questions from inside a sandbox."""

from support.waiting import until
from torpor import Approval


def pending(sandbox, count=1):
    """Its newest pending approval, once it has this many."""
    return until(lambda: (found := Approval.list(sandbox=sandbox)) and len(found) == count and found)[-1]


def asks(sandbox, arguments):
    """Start `torpor ask`, and return the process and its approval."""
    process = sandbox.spawn(f"torpor ask {arguments}")
    return process, pending(sandbox)


def falls_asleep(sandbox):
    until(lambda: sandbox.info().state == "sleeping")


def kinds(sandbox):
    return [event.kind for event in sandbox.events()]

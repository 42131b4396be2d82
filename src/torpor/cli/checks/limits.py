"""Reports how the daemon enforces the limits on CPU and memory."""

from __future__ import annotations

from torpor.cli.checks import Check, CheckContext, ask_daemon


def _limits(context: CheckContext) -> str:
    """Only the daemon knows, since it may be in another control group than this command."""
    if (daemon := ask_daemon(context, "/daemon")) is None:
        return (
            "no daemon runs; start one with `torpor ls`, and `torpor doctor` will show how it enforces them"
        )
    return str(daemon.get("limits", "the daemon is of an older Torpor; restart it"))


CHECKS = [Check("limits", _limits, after=("settings",), optional=True)]

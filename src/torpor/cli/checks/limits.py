"""Reports how the limits on CPU and memory are enforced on this host."""

from __future__ import annotations

import secrets

from torpor.cli.checks import Check, CheckContext


def _limits(context: CheckContext) -> str:
    from torpor.runtime import cgroups

    group = cgroups.Cgroup.make(cgroups.places(), secrets.token_hex(8))
    group.remove()
    kinds = {name: f"cgroup v{place.version}" for name, place in group.groups.items()}
    memory = f"polling and {kinds['memory']}" if "memory" in kinds else "polling"
    found = f"CPU by {kinds.get('cpu', 'freezing')}, memory by {memory}"
    if cgroups.CgroupSettings.load().limits == "poll":
        return f"{found} (TORPOR_LIMITS=poll)"
    return found if kinds else f"{found} (no cgroup is writable)"


CHECKS = [Check("limits", _limits, after=("settings",), optional=True)]

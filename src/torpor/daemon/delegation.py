"""Gets a control group for the guests from systemd, which lets no unit make groups that it has not delegated.

Each daemon asks for a new scope. A unit's own group would not do, since a restart puts a process back into
it, which cgroup v2 refuses once it has limits below it. Guests stay in their scope when their daemon goes.

A scope needs a process, so either the daemon moves there or a small shell does, the holder. A service must
stay in its unit, and sends the holder. Any other daemon moves and leaves the holder behind, where it keeps a
login session open, and makes a shutdown wait as long for the daemon as it would wait for that session.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import secrets
import subprocess
from pathlib import Path

from torpor.daemon import systemd
from torpor.runtime import cgroups

_STOP_SECONDS = 150  # the least that a shutdown waits for a scope; the service has as long
_SESSION, _USER = re.compile(r"session-.+\.scope"), re.compile(r"user-\d+\.slice|user@\d+\.service")
# It prints a line at each SIGTERM, and lives until the daemon has ended. Unless it was signalled, it then
# stays while the group that it was told of has guests, since those end with the user's last session.
_HOLDER = """
trap 'again=1 signalled=1; echo' TERM; trap '' HUP PIPE; again=1
while [ "$again" ]; do again=; read -r line && again=1 events=$line; done
trap - TERM
while [ ! "$signalled" ] && read -r _ populated < "$events" && [ "$populated" = 1 ]; do sleep 5; done
"""

log = logging.getLogger(__name__)


class Holder:
    """The shell that is in the scope, or in the unit that the daemon has left."""

    def __init__(self, *, may_outlive: bool, in_session: bool) -> None:
        self._may_outlive, self._in_session = may_outlive, in_session
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _HOLDER, "torpor-holder"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            cwd="/",
            start_new_session=True,
        )
        assert self._shell.stdin is not None and self._shell.stdout is not None
        self._input, self.signals = self._shell.stdin, self._shell.stdout  # a line for each SIGTERM
        self.pid = self._shell.pid

    def stay_for(self, scope: Path) -> None:
        self._input.write(os.fsencode(f"{scope}/cgroup.events\n"))

    def ends_the_daemon(self) -> bool:
        """Whether a SIGTERM to the holder is for the daemon too. A logout is not, if it may stay. Blocks."""
        if not self._may_outlive or systemd.host_is_stopping():
            return True
        return self._in_session and os.geteuid() != 0 and not systemd.user_lingers()

    def end(self) -> None:
        self._shell.kill()
        self._shell.wait()


def enter_scope(home: Path, *, in_background: bool) -> Holder | None:
    """Have guests' groups made in a new scope, if systemd offers one. Call it before starting a process."""
    own = next((place.folder for place in cgroups.own().values() if place.version == 2), None)
    if own is None or not cgroups.wanted() or not systemd.is_booted() or "nomad.slice" in own.parts:
        return None  # Nomad's groups are not systemd's, and what it runs should stay within them
    units = [
        name for name in own.parts if name.endswith((".service", ".scope")) and not _USER.fullmatch(name)
    ]
    unit, under_user = (units or [""])[-1], f"user@{os.geteuid()}.service" in own.parts
    stays, in_session = not in_background and unit.endswith(".service"), bool(_SESSION.fullmatch(unit))
    if os.geteuid() and not (under_user or in_session):
        return None  # a system service must not come to depend on whether its user is logged in
    holder = Holder(may_outlive=in_background, in_session=in_session)
    moved, name = holder.pid if stays else os.getpid(), f"torpor-{secrets.token_hex(4)}.scope"
    seconds = max(_STOP_SECONDS, systemd.stop_seconds(unit, user=under_user))
    properties: dict[str, int | str] = {"TimeoutStopUSec": min(round(seconds * 10**6), systemd.INFINITY)}
    if (limits := _limits(own)) != dict.fromkeys(limits, systemd.INFINITY):
        # On a slice, so that they also cover the scopes of this home's former daemons.
        label = hashlib.sha256(os.fsencode(home)).hexdigest()[:8]
        properties["Slice"] = f"{'app' if os.geteuid() else 'system'}-torpor_{label}.slice"
    try:
        systemd.start_scope(name, moved, properties)
        if "Slice" in properties:
            systemd.set_properties(str(properties["Slice"]), limits)
        cgroups.take_over(group := next(iter(cgroups.own(Path(f"/proc/{moved}")).values())).folder, moved)
        if not stays:
            holder.stay_for(group)
    except OSError as error:  # the holder stays, since the daemon may have been moved all the same
        log.info("systemd gave no control group for the guests: %s", error)
    return holder


def _limits(own: Path) -> dict[str, int]:
    """The limits of the daemon's unit and slices, as systemd's properties, so that guests keep to them."""
    memory, cpu = [systemd.INFINITY], [systemd.INFINITY]
    for group in (own, *own.parents):
        if _USER.fullmatch(group.name):  # the scope is below that too
            break
        memory += [int(word) for word in cgroups.words(group / "memory.max") if word.isdigit()]
        if (quota := cgroups.words(group / "cpu.max")) and quota[0].isdigit():
            cpu.append(int(quota[0]) * 10**6 // int(quota[1]))
    return {"MemoryMax": min(memory), "CPUQuotaPerSecUSec": min(cpu)}

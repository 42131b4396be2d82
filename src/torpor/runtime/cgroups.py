"""A control group for each instance, v2 or v1, where the host lets this user make one.

The groups are made in the scope that systemd has delegated (see `daemon.delegation`), or else below the
daemon's own group, so that its limits cover them too.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from torpor.settings import ANY_CASE, Section

PREFIX = "torpor-"
_DAEMON = "torpor.daemon"  # on v2, a group with children that have limits may hold no process itself
_CONTROLLERS = ("cpu", "memory")
_PERIOD = 100_000  # microseconds
_LEFTOVER_SECONDS = 60


class CgroupSettings(Section):
    limits: Annotated[Literal["auto", "poll"], ANY_CASE] = "auto"  # `poll` leaves cgroups alone


@dataclass(frozen=True)
class CgroupFolder:
    """A folder in one controller's hierarchy, and the version of that hierarchy."""

    version: int
    folder: Path
    threaded: bool = False  # whether the groups below it must be, since a process may be put into it


_delegated: list[Path] = []  # the scope, once this process has one
_settled: list[dict[str, CgroupFolder]] = []


def wanted() -> bool:
    return CgroupSettings.load().limits != "poll"


def words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def own(proc: Path = Path("/proc/self")) -> dict[str, CgroupFolder]:
    """This process's group for each controller that is mounted."""
    try:
        lines = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return {}
    paths = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    found = {}
    for _, _, _, root, point, *rest in mounts:
        kind = rest[rest.index("-") + 1]
        for name in _CONTROLLERS:
            if kind == "cgroup" and name in rest[-1].split(","):
                version, path = 1, paths.get(name)
            elif kind == "cgroup2" and name in words(Path(point, "cgroup.controllers")):
                version, path = 2, paths.get("")
            else:
                continue
            if path is not None and path.is_relative_to(root):
                found[name] = CgroupFolder(version, Path(point, path.relative_to(root)))
    return found


def take_over(scope: Path, pid: int) -> None:
    """Make groups in a delegated scope from now on. `pid` is its one process."""
    _step_aside(scope, pid)
    _delegated[:] = [scope]


def _step_aside(group: Path, pid: int) -> None:
    (group / _DAEMON).mkdir(exist_ok=True)
    (group / _DAEMON / "cgroup.procs").write_text(str(pid))


def _is_delegated_service(group: Path) -> bool:
    with contextlib.suppress(OSError):
        own_unit = group.suffix == ".service" and not group.name.startswith("user@")
        return own_unit and os.getxattr(group, "user.delegate") == b"1"
    return False


def _v2_place(own_group: Path, name: str) -> CgroupFolder | None:
    alone = words(own_group / "cgroup.procs") == [str(os.getpid())]
    if _delegated:
        place = CgroupFolder(2, _delegated[0])
    elif own_group.name == _DAEMON or _is_delegated_service(own_group.parent):  # as by DelegateSubgroup=
        place = CgroupFolder(2, own_group.parent)
    elif not (own_group.parent / "cgroup.procs").exists():  # the host's root, or a container's
        if not alone and name not in words(own_group / "cgroup.subtree_control"):
            return None
        place = CgroupFolder(2, own_group)
    elif name == "cpu" and (alone or words(own_group / "cgroup.type") == ["domain", "threaded"]):
        # Nomad and systemd put a restarted daemon into the same group. The kernel allows that only while the
        # groups below are threaded, and those cannot limit memory.
        place = CgroupFolder(2, own_group, threaded=True)
    else:
        return None
    writable = os.access(place.folder / "cgroup.procs", os.W_OK)
    return place if writable and name in words(place.folder / "cgroup.controllers") else None


def places(proc: Path = Path("/proc/self")) -> dict[str, CgroupFolder]:
    """Where this process may make groups, by controller. It changes nothing."""
    if _settled:
        return _settled[0]
    groups = own(proc).items() if wanted() else ()
    found = {name: _v2_place(each.folder, name) if each.version == 2 else each for name, each in groups}
    return {name: place for name, place in found.items() if place and os.access(place.folder, os.W_OK)}


def claim() -> dict[str, CgroupFolder]:
    """Make `places` ready for use, and remove the empty groups that crashes have left there."""
    found = {}
    for name, place in places().items():
        with contextlib.suppress(OSError):
            control = place.folder / "cgroup.subtree_control"
            if place.version == 2 and name not in words(control):
                if place.threaded:  # a child that stays, by which a later call knows the group
                    _make_group(place, _DAEMON)
                elif str(os.getpid()) in words(place.folder / "cgroup.procs"):
                    _step_aside(place.folder, os.getpid())
                control.write_text(f"+{name}")
            found[name] = place
        for group in place.folder.glob(PREFIX + "[0-9a-f]" * 16):
            with contextlib.suppress(OSError):  # the kernel refuses while it holds a process
                if time.time() - group.stat().st_ctime > _LEFTOVER_SECONDS:
                    group.rmdir()
    return found


def settle() -> None:
    """Claim `places` for good. The daemon does this before it has children, while it may still be alone."""
    _settled[:] = [claim()]


def describe() -> str:
    """How this process enforces the limits on CPU and memory."""
    kinds = {name: f"cgroup v{place.version}" for name, place in places().items()}
    memory = f"polling and {kinds['memory']}" if "memory" in kinds else "polling"
    found = f"CPU by {kinds.get('cpu', 'freezing')}, memory by {memory}"
    return found if kinds else f"{found} ({'no cgroup is writable' if wanted() else 'TORPOR_LIMITS=poll'})"


def _make_group(parent: CgroupFolder, name: str) -> Path:
    (folder := parent.folder / name).mkdir(exist_ok=True)
    if parent.threaded:
        (folder / "cgroup.type").write_text("threaded")
    return folder


def memory_left(place: CgroupFolder | None) -> int | None:
    """What the tightest limit on this group and those above it still allows, with caches dropped."""
    if place is None:
        return None
    limit_file, used_file, cache_keys = (
        ("memory.max", "memory.current", ("active_file", "inactive_file"))
        if place.version == 2
        else ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
    )
    left = []
    for group in (place.folder, *place.folder.parents):
        limit = words(group / limit_file)
        if limit and limit[0].isdigit() and int(limit[0]) < 1 << 60:
            listed = words(group / "memory.stat")
            stat = dict(zip(listed[::2], listed[1::2], strict=False))
            cache = sum(int(stat.get(key, 0)) for key in cache_keys)
            left.append(int(limit[0]) - sum(map(int, words(group / used_file))) + cache)
    return min(left, default=None)


class Cgroup:
    """One instance's groups. A controller that is missing here is left to the caller's polling."""

    def __init__(self, groups: Mapping[str, CgroupFolder]) -> None:
        self.groups = dict(groups)

    @classmethod
    def make(cls, parents: Mapping[str, CgroupFolder], instance_id: str) -> Cgroup:
        groups = {}
        for name, parent in parents.items():
            with contextlib.suppress(OSError):
                groups[name] = CgroupFolder(parent.version, _make_group(parent, f"{PREFIX}{instance_id}"))
        return cls(groups)

    def join_files(self) -> list[Path]:
        """The files to which a single-threaded process writes 0 to join.

        On v1 that is `tasks`, which avoids a slow global lock.
        """
        files = {
            each.folder / ("tasks" if each.version == 1 else "cgroup.procs") for each in self.groups.values()
        }
        return sorted(files)

    def limit_cpu(self, cpus: float | None) -> bool:
        if (group := self.groups.get("cpu")) is None:
            return False
        if group.version == 2:
            return _set(group, "cpu.max", f"{'max' if cpus is None else round(cpus * _PERIOD)} {_PERIOD}")
        return _set(group, "cpu.cfs_quota_us", -1 if cpus is None else round(cpus * _PERIOD))

    def limit_memory(self, size: int) -> bool:
        """Make the processes stall past `size`.

        The OOM killer is avoided, as it would end the whole guest. So is swap, in which a guest could go on
        growing.
        """
        if (group := self.groups.get("memory")) is None:
            return False
        if group.version == 2:
            _set(group, "memory.swap.max", 0)  # absent on a kernel without swap
            return _set(group, "memory.max", 2 * size) and _set(group, "memory.high", size)
        _set(group, "memory.swappiness", 0)
        return _set(group, "memory.oom_control", 1) and _set(group, "memory.limit_in_bytes", size)

    def stalled(self) -> bool:
        if (group := self.groups.get("memory")) is None:
            return False
        if group.version == 2:
            high, used = (words(group.folder / name) for name in ("memory.high", "memory.current"))
            return bool(high and used and high[0].isdigit() and int(used[0]) > int(high[0]) + (4 << 20))
        return words(group.folder / "memory.oom_control")[2:4] == ["under_oom", "1"]

    def remove(self) -> None:
        for group in self.groups.values():
            with contextlib.suppress(OSError):
                group.folder.rmdir()


def _set(group: CgroupFolder, file: str, value: object) -> bool:
    try:
        (group.folder / file).write_text(str(value))
    except OSError:
        return False
    return True

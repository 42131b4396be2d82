"""A control group for each instance, v2 or v1, where the host lets this user make one.

The groups are made below the daemon's own wherever that is possible, so that its limits cover them too.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torpor.settings import Section

PREFIX = "torpor-"
_DAEMON = "torpor.daemon"  # on v2, a group with children that have limits may hold no process itself
# A restart puts the new daemon into the service's own group, which therefore may never have such children.
_SERVICE = "app.slice/torpor.service"
_CONTROLLERS = ("cpu", "memory")
_PERIOD = 100_000  # microseconds
_LEFTOVER_SECONDS = 60


class CgroupSettings(Section):
    limits: Literal["auto", "poll"] = "auto"  # `poll` leaves cgroups alone


@dataclass(frozen=True)
class CgroupFolder:
    """A folder in one controller's hierarchy, and the version of that hierarchy."""

    version: int
    folder: Path


def _words(path: Path) -> list[str]:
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
            elif kind == "cgroup2" and name in _words(Path(point, "cgroup.controllers")):
                version, path = 2, paths.get("")
            else:
                continue
            if path is not None and path.is_relative_to(root):
                found[name] = CgroupFolder(version, Path(point, path.relative_to(root)))
    return found


def _v2_parent(folder: Path, name: str) -> Path | None:
    def usable(group: Path, file: str) -> bool:
        writable = os.access(group, os.W_OK) and os.access(group / "cgroup.procs", os.W_OK)
        return writable and name in _words(group / file)

    alone = _words(folder / "cgroup.procs") == [str(os.getpid())] and not folder.match(_SERVICE)
    if folder.name == _DAEMON:
        return folder.parent if usable(folder.parent, "cgroup.controllers") else None
    if usable(folder, "cgroup.controllers" if alone else "cgroup.subtree_control"):
        return folder
    # Beside the daemon, unless that would free the guests from a limit that was put on it.
    capped = any(_words(folder / file)[:1] not in ([], ["max"]) for file in ("memory.max", "cpu.max"))
    return folder.parent if not capped and usable(folder.parent, "cgroup.subtree_control") else None


def places(proc: Path = Path("/proc/self")) -> dict[str, CgroupFolder]:
    """Where this process may make groups, by controller. It changes nothing."""
    if CgroupSettings.load().limits == "poll":
        return {}
    found = {}
    for name, place in own(proc).items():
        folder = _v2_parent(place.folder, name) if place.version == 2 else place.folder
        if folder is not None and os.access(folder, os.W_OK):
            found[name] = CgroupFolder(place.version, folder)
    return found


def claim() -> dict[str, CgroupFolder]:
    """Make `places` ready for use, and remove the empty groups that crashes have left there."""
    found = {}
    for name, place in places().items():
        with contextlib.suppress(OSError):
            control = place.folder / "cgroup.subtree_control"
            if place.version == 2 and name not in _words(control):
                (place.folder / _DAEMON).mkdir(exist_ok=True)
                (place.folder / _DAEMON / "cgroup.procs").write_text("0")
                control.write_text(f"+{name}")
            found[name] = place
        for group in place.folder.glob(PREFIX + "[0-9a-f]" * 16):
            with contextlib.suppress(OSError):  # the kernel refuses while it holds a process
                if time.time() - group.stat().st_ctime > _LEFTOVER_SECONDS:
                    group.rmdir()
    return found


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
        limit = _words(group / limit_file)
        if limit and limit[0].isdigit() and int(limit[0]) < 1 << 60:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cache = sum(int(stat.get(key, 0)) for key in cache_keys)
            left.append(int(limit[0]) - sum(map(int, _words(group / used_file))) + cache)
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
                (folder := parent.folder / f"{PREFIX}{instance_id}").mkdir(exist_ok=True)
                groups[name] = CgroupFolder(parent.version, folder)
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

        The OOM killer is avoided, as it would end the whole guest.
        """
        if (group := self.groups.get("memory")) is None:
            return False
        if group.version == 2:
            return _set(group, "memory.max", 2 * size) and _set(group, "memory.high", size)
        return _set(group, "memory.oom_control", 1) and _set(group, "memory.limit_in_bytes", size)

    def stalled(self) -> bool:
        if (group := self.groups.get("memory")) is None:
            return False
        if group.version == 2:
            high, used = (_words(group.folder / name) for name in ("memory.high", "memory.current"))
            return bool(high and used and high[0].isdigit() and int(used[0]) > int(high[0]) + (4 << 20))
        return _words(group.folder / "memory.oom_control")[2:4] == ["under_oom", "1"]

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

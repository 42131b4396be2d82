"""What a home holds of its host: processes, descriptors, mounts, control groups and disk."""

import contextlib
import os
import re
import time
from collections import Counter
from pathlib import Path

from support.caps import descendants

from soak import BrokenPromiseError

# Events and the meter's intervals are kept for good, so the records and the log grow by design.
_GROWING = ("records.db", "mirror.sqlite", "daemon.log", "archive-index")


def _descriptors(pid):
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = os.readlink(entry)
            if "records.db" not in target:  # a connection for each thread of a bounded pool, opened on demand
                yield re.sub(r"\[\d+\]|\b[0-9a-f]{16,}\b|\b\d+\b", "", target)


def _sizes(home):
    sizes = Counter()
    for folder, folders, files in os.walk(home.path):
        for path in (Path(folder, name) for name in folders + files):
            with contextlib.suppress(OSError):
                top = path.relative_to(home.path).parts[0]
                sizes[top] += 0 if path.is_dir() else path.lstat().st_size
    return sizes


def take(home, root):
    """Counts by (resource, kind). `root` is an ancestor of every process that the home has started."""
    daemon = home.pid  # asking opens a connection, so the descriptors are counted last
    counts = Counter(("processes", name) for name in descendants(root).values())
    for pid in (os.getpid(), daemon):
        mounts = Path(f"/proc/{pid}/mountinfo").read_text().splitlines()
        counts.update(("mounts", line.split()[4]) for line in mounts if str(home.root) in line)
    counts["folders", "instances"] = len(list(home.path.glob("instances/*/*")))
    counts["folders", "checkpoints"] = len(list(home.path.glob("checkpoints/*")))
    for top, size in _sizes(home).items():
        if not top.startswith(_GROWING) and top != "instances":  # whose files hold pids, of any length
            counts["disk_bytes", top] = size
    counts.update(("descriptors", kind) for kind in _descriptors(daemon))
    return counts


def totals(counts):
    found = dict.fromkeys(("processes", "descriptors", "mounts", "folders", "disk_bytes"), 0)
    for (resource, _), count in counts.items():
        found[resource] += count
    return found


def growth(home):
    """What may grow, for the report."""
    status = Path(f"/proc/{home.pid}/status").read_text()
    found = {name: int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("VmRSS", "Threads")}
    kept = sum(size for top, size in _sizes(home).items() if top.startswith(_GROWING))
    return {
        "daemon_mib": found["VmRSS"] >> 10,
        "daemon_threads": found["Threads"],
        "records_and_log_bytes": kept,
    }


def return_to(baseline, home, root, seconds=60):
    """The census, once it has no more of anything than the baseline. Cleaning up may take a moment."""
    deadline = time.monotonic() + seconds
    while extra := (found := take(home, root)) - baseline:
        if time.monotonic() > deadline:
            raise BrokenPromiseError(f"left behind: {dict(extra)}")
        time.sleep(0.5)
    return found

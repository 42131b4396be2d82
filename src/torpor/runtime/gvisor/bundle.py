"""The OCI bundle that tells runsc what a guest is made of."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from torpor.runtime import id_maps
from torpor.runtime.base import STATE_MB, Launch
from torpor.runtime.enclosure import GUEST_NETWORK, staged
from torpor.runtime.gvisor import cpu
from torpor.runtime.gvisor.volumes import SHARED
from torpor.toolchain.runsc.builds import Build

# These hold inside gVisor's kernel alone. Root in the guest is meant to be root.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "IPC_LOCK"),
        *("IPC_OWNER", "KILL", "MKNOD", "NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID"),
        *("SYS_ADMIN", "SYS_CHROOT", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE"),
    )
]
_MAPS_IMAGES_WELL = "20240930"  # see `guest.libc_layer`


def sources(folder: Path, launch: Launch) -> list[Path]:
    """All that runsc's unprivileged processes open by name, and so must find on the enclosure's stage."""
    own = (folder / name for name in ("root", "disk", "state", SHARED))
    return [launch.program, launch.interpreter, launch.agent, *own]


def write(folder: Path, launch: Launch, build: Build) -> None:
    """Write the bundle into the instance's folder."""
    for name in ("root", "disk", "state"):
        (folder / name).mkdir()
        (folder / name).chmod(0o755)

    def bind(name: str, source: Path, *options: str) -> dict[str, Any]:
        return {
            "destination": f"/.torpor/{name}",
            "type": "bind",
            "source": str(staged(source)),
            "options": options,
        }

    annotations = {
        "dev.gvisor.spec.rootfs.source": str(launch.image),
        "dev.gvisor.spec.rootfs.type": "erofs",
    }
    # runsc's own overlay has no size limit. These hints make a tmpfs with one, backed by a file in the
    # source folder, and the guest agent builds the overlay on it.
    for name, size_mb in (("disk", launch.disk_mb), ("state", STATE_MB)):
        hints = {
            "source": staged(folder / name),
            "type": "tmpfs",
            "share": "container",
            "options": f"size={size_mb}m,mode=755",
        }
        annotations |= {f"dev.gvisor.spec.mount.{name}.{key}": str(value) for key, value in hints.items()}

    if cpu.is_marked(folder):
        annotations[cpu.ANNOTATION] = ",".join(cpu.FEATURES)

    namespaces = [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]
    linux: dict[str, Any] = {"namespaces": [*namespaces, {"type": "network", "path": GUEST_NETWORK}]}
    if id_maps.needed():
        linux["namespaces"].append({"type": "user"})
        ids = [{"containerID": 0, "hostID": id_maps.FIRST, "size": id_maps.COUNT}]
        linux |= {"uidMappings": ids, "gidMappings": ids}

    spec = {
        "ociVersion": "1.0.2",
        "root": {"path": str(staged(folder / "root")), "readonly": True},
        "hostname": "torpor",
        "process": {
            "cwd": "/",
            "args": ["/.torpor/python/bin/python3", "-IS", "/.torpor/agent/bin/init"],
            "env": [
                "LANG=C.UTF-8",
                f"TORPOR_CORES={launch.cores}",
                f"TORPOR_COPY_LIBC={not build.is_at_least(_MAPS_IMAGES_WELL):d}",
            ],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(
                ("bounding", "effective", "permitted", "inheritable"), _CAPABILITIES
            ),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 65536}],
        },
        "mounts": [
            bind("python", launch.interpreter, "ro"),
            bind("agent", launch.agent, "ro"),
            bind("disk", folder / "disk"),
            bind("state", folder / "state"),
            bind("volumes", folder / SHARED, "rbind"),
        ],
        "linux": linux,
        "annotations": annotations,
    }
    (folder / "config.json").write_text(json.dumps(spec))
    # runsc reads the guest's total memory from this file, which stands in for the host's.
    (folder / "meminfo").write_text(f"MemTotal: {launch.memory_mb * 1024} kB\n")

"""Derives records for stored things from their own metadata. Everything here blocks.

A manifest in the archive holds its checkpoint's record. A folder in the home tells only what it runs on, so
its sandbox gets a new id, the default project, and no way out to the network.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from torpor import durable
from torpor.checkpoints import manifest
from torpor.checkpoints.archive import manifests
from torpor.checkpoints.archive.store import Archive
from torpor.core.builds import BASE
from torpor.core.ids import new_id, recovered_name
from torpor.core.principal import DEFAULT_PROJECT
from torpor.errors import DamagedError, InvalidError
from torpor.features.storage.metadata import CheckpointMetadata, Rows
from torpor.images.model import ImageInfo
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord, Tier
from torpor.records.spec import GuestBuild, Spec
from torpor.runtime import shares
from torpor.units import MIB

_CLOSED = Spec(egress=[])
_EROFS_MAGIC, _EROFS_OFFSET = bytes.fromhex("e2e1f5e0"), 1024


@dataclasses.dataclass(frozen=True)
class Unreadable:
    what: str
    why: str


def in_archive(archive: Archive, known: set[str]) -> Iterator[Rows | Unreadable]:
    """Yield the records of the archive's checkpoints, but for the `known` ones."""
    archive.check(writing=False)
    for project in archive.bucket.folders("projects"):
        with archive.chunk_store(project) as chunk_store:
            for name in sorted(chunk_store.names("manifests", r"cp\w+").keys() - known):
                try:
                    if found := manifests.read(chunk_store, name):
                        yield _from_about(project, name, found.about)
                except (DamagedError, InvalidError, ValueError) as error:
                    yield Unreadable(f"checkpoint {name} in the archive", str(error))


def _from_about(project: str, name: str, about: dict[str, Any]) -> Rows:
    if "rows" in about:
        rows = Rows.model_validate(about["rows"])
        return Rows(checkpoint=dataclasses.replace(rows.checkpoint, tier=Tier.ARCHIVE), sandbox=rows.sandbox)
    metadata = CheckpointMetadata.model_validate(about)
    own = _checkpoint(name, metadata.manifest.encode(), metadata.spec, metadata.build, 0)
    own = dataclasses.replace(own, project_id=project, sandbox_id=metadata.sandbox_id, tier=Tier.ARCHIVE)
    return Rows(checkpoint=own, sandbox=None)


def checkpoint_folder(folder: Path, images: dict[str, ImageInfo]) -> CheckpointRecord:
    """Derive a checkpoint's record from its folder. `images` are those that the records know, by digest."""
    found = manifest.parse(text := (folder / manifest.NAME).read_bytes())
    # With a limit below what it holds, its largest process would be killed, or its files would not fit.
    room_mb = 2 * found.size // MIB
    sizes = {"disk_mb": max(_CLOSED.disk_mb, room_mb)}
    sizes["memory_mb"] = max(_CLOSED.memory_mb, room_mb if found.memory else 0)
    sizes |= {key: found.details[key] for key in ("cores", "memory_mb") if key in found.details}
    spec, build = _settings(found.runtime, found.artifacts, images, **sizes)
    build = build.model_copy(update={"variant": found.details.get("accelerator", "")})
    return _checkpoint(folder.name, text, spec, build, (folder / manifest.NAME).stat().st_mtime)


def _checkpoint(
    checkpoint_id: str, text: bytes, spec: Spec, build: GuestBuild, at: float
) -> CheckpointRecord:
    found = manifest.parse(text)
    return CheckpointRecord(
        id=checkpoint_id,
        project_id=DEFAULT_PROJECT,
        sandbox_id=new_id("sb"),
        parent_id=None,
        name=recovered_name(checkpoint_id),
        kind=CheckpointKind.MANUAL,
        memory=found.memory,
        size_bytes=found.size,
        digest=blake3(text).hexdigest(),
        spec=spec,
        build=build,
        created_at=at,
    )


def _settings(
    runtime: str,
    digests: dict[str, str],
    images: dict[str, ImageInfo],
    cores: int = 1,
    memory_mb: int = _CLOSED.memory_mb,
    disk_mb: int = _CLOSED.disk_mb,
) -> tuple[Spec, GuestBuild]:
    digest = digests["image"]
    image = images.get(digest) or ImageInfo(name=recovered_name(digest), digest=digest)
    image = image.model_copy(update={"start": None, "ready": None})
    spec = _CLOSED.changed(
        image=image.name, runtime=runtime, cpus=cores, memory_mb=memory_mb, disk_mb=disk_mb
    )
    fixed = {"memory_mb": None if runtime == "gvisor" else memory_mb, "image_config": image.model_dump()}
    return spec, GuestBuild.model_validate(
        {"runtime": runtime, "cores": cores, "disk_mb": disk_mb, **digests, **fixed}
    )


def guest_folder(folder: Path, images: dict[str, ImageInfo], host: str) -> SandboxRecord:
    """Derive a running sandbox's record from a living guest's folder."""
    digests, sizes = {"program": (folder / "program").readlink().name}, {}
    if (bundle := folder / "config.json").exists():
        config = json.loads(bundle.read_bytes())
        sources = {Path(each["destination"]).name: Path(each["source"]).name for each in config["mounts"]}
        image = Path(config["annotations"]["dev.gvisor.spec.rootfs.source"]).name
        if (folder / "image").is_symlink():  # its root is a layer over this
            image = (folder / "image").readlink().name
        digests |= {"image": image, "interpreter": sources["python"], "agent": sources["agent"]}
        sizes = {
            "cores": _number(r"TORPOR_CORES=(\d+)", " ".join(config["process"]["env"])),
            "disk_mb": _number(r"size=(\d+)m", config["annotations"]["dev.gvisor.spec.mount.disk.options"]),
            "memory_mb": _number(r"(\d+) kB", (folder / "meminfo").read_text()) // 1024,
        }
    else:  # a microVM has its interpreter and guest agent in its memory, so any will do
        artifacts = (folder / "image").readlink().parent
        digests["image"] = (folder / "image").readlink().name
        for part, program in (("interpreter", "python3"), ("agent", "init")):
            digests[part] = max(artifacts.glob(f"[!.]*/bin/{program}")).parent.parent.name
    spec, build = _settings(folder.parent.name, digests, images, **sizes)
    uses = {
        f"/mnt/{name}": name if writable else f"{name}:ro" for name, (_, writable) in mounts(folder).items()
    }
    at = (folder / "keeper").stat().st_mtime
    return SandboxRecord(
        *(new_id("sb"), DEFAULT_PROJECT, host, spec.changed(volumes=uses), build, at, at),
        name=recovered_name(folder.name),
        instance_id=folder.name,
    )


def mounts(guest: Path) -> dict[str, tuple[Path, bool]]:
    """A living guest's volumes by name: each one's folder, and whether it is writable."""
    binds = json.loads((guest / "plan.json").read_bytes())["binds"]
    return {
        Path(target).name: (Path(source), writable)
        for source, target, writable in binds
        if Path(target).parent.parent.name == guest.name and Path(source).name.startswith("vol")
        if not shares.is_share(Path(target).name)
    }


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def is_image(artifact: Path) -> bool:
    if not artifact.is_file():
        return False
    with artifact.open("rb") as file:
        file.seek(_EROFS_OFFSET)
        return file.read(len(_EROFS_MAGIC)) == _EROFS_MAGIC


def base_images(cache: Path) -> dict[str, ImageInfo]:
    """The versions of `base` that the cache holds, by digest."""
    digests = map(durable.digest, cache.glob("artifacts/image-base-*"))
    return {digest: ImageInfo(name=BASE, digest=digest, user="user") for digest in digests}
